// The worst samples. Where the reader may choose, the data has both ends of the measure.

import { button, element, having, section } from "./elements.js";
import { sampleCards } from "./samples.js";

// The page knows the directions of only those metrics that it lists.
const isHigherBetter = (found, page) =>
  page.higherIsBetter(found.measure) ?? found.higher_is_better;

export function worstEnd(found, page) {
  const end = isHigherBetter(found, page) ? "lowest" : "highest";
  return found.other?.end === end ? found.other : found;
}

export function worst({ worst: found }, page) {
  if (!found?.rows.length) return null;
  if (!found.other) return shown("Worst samples", found);
  const [better, end] = [isHigherBetter(found, page), worstEnd(found, page)];
  const showOtherEnd = () => {
    page.flip(found.measure);
    if (page.higherIsBetter(found.measure) === better) page.flip(found.measure);
    document.getElementById("worst-flip")?.focus({ preventScroll: true }); // it has been redrawn
  };
  const flip = button("", showOtherEnd, `Show the ${better ? "highest" : "lowest"}`);
  having(flip, { id: "worst-flip" });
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
