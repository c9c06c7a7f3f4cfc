// A frame of fixed proportions, in which drawings lie over the sample's image.

import { element, having } from "../elements.js";

const MOST_OBLONG = 6;

export function stage(view, title, ...layers) {
  const image = view.image && having(element("img", "photo"), { src: view.image, alt: "" });
  const frame = element("div", "stage", image, ...layers);
  frame.style.setProperty("--ratio", Math.min(MOST_OBLONG, Math.max(1 / MOST_OBLONG, view.ratio)));
  return element("figure", "", title && element("figcaption", "soft", title), frame);
}
