// The worst samples. Where the reader may choose, the data has both ends of the measure.

import { element, section } from "./elements.js";
import { sampleCards } from "./samples.js";

export function worst({ worst: found }, page) {
  if (!found?.rows.length) return null;
  if (!found.other) return shown("Worst samples", found);
  // The page knows the directions of only those metrics that it lists.
  const better = page.higherIsBetter(found.measure) ?? found.higher_is_better;
  const end = [found, found.other].find((one) => one.end === (better ? "lowest" : "highest"));
  const flip = element("button", "", `Show the ${better ? "highest" : "lowest"}`);
  flip.type = "button";
  flip.id = "worst-flip";
  flip.onclick = () => {
    page.flip(found.measure);
    if (page.higherIsBetter(found.measure) === better) page.flip(found.measure);
    document.getElementById(flip.id)?.focus({ preventScroll: true }); // it has been drawn anew
  };
  const said =
    better === null
      ? `Nothing says whether a higher ${found.measure} is better.`
      : `A ${better ? "higher" : "lower"} ${found.measure} is taken as better.`;
  const title = better === null ? "Highest samples" : "Worst samples";
  return shown(title, end, element("p", "worst-direction", element("span", "", said), flip));
}

function shown(title, found, control) {
  return section("worst", title, control, element("p", "", found.note), sampleCards(found));
}
