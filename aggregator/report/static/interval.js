// Draws a value and its interval on a line. It is plain HTML, so it fits a table's cell.

import { element } from "./elements.js";

// The ends of a line that holds all these values. Null ones are passed over.
export function extentOf(values) {
  const known = values.filter(Number.isFinite);
  return [Math.min(...known), Math.max(...known)];
}

// `reference` is marked by a rule from top to bottom. `tone` is "better", "worse" or "".
export function intervalLine({ value, interval, reference, extent: [low, high], tone }) {
  const percent = (at) => (high > low ? (100 * (at - low)) / (high - low) : 50);
  const mark = (className, from, to = from) => {
    const node = element("i", className);
    node.style.left = `${percent(from)}%`;
    if (to > from) node.style.width = `${percent(to) - percent(from)}%`;
    return node;
  };
  const line = element(
    "div",
    `interval-line ${tone}`,
    Number.isFinite(reference) && mark("reference", reference),
    interval && mark("span", ...interval),
    Number.isFinite(value) && mark("point", value),
  );
  line.ariaHidden = "true"; // the numbers stand beside it
  return line;
}

// 1 if the whole interval is above `reference`, -1 if it is below, and otherwise 0.
export function sideOf(interval, reference) {
  if (!interval || !Number.isFinite(reference)) return 0;
  return Number(interval[0] > reference) - Number(interval[1] < reference);
}

export function toneOf(side, higherIsBetter) {
  if (!side || typeof higherIsBetter !== "boolean") return "";
  return side > 0 === higherIsBetter ? "better" : "worse";
}
