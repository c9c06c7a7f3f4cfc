// A target map, the predicted one and their difference, with a legend of classes.

import { element, having } from "../elements.js";
import { stage } from "./stage.js";

export function maps(view) {
  const panels = view.panels.map(({ title, src }) =>
    stage(view, title, having(element("img", `map ${title}`), { src, alt: title })),
  );
  if (view.image) panels.push(stage(view, "image"));
  const legend = view.legend.map(({ name, colour, value }) => {
    const swatch = element("i", "swatch");
    swatch.style.background = colour;
    return element("li", "", swatch, `${name} `, element("span", "soft", `IoU ${value}`));
  });
  return [
    element("div", `map-panels of-${panels.length}`, panels),
    legend.length > 0 && element("ul", "sample-legend", legend),
  ];
}
