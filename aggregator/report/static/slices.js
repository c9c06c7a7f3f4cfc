// The metrics for each value of a column.

import { card, section, table } from "./elements.js";
import { number, rangeOf } from "./format.js";

export function slices({ slices: byColumn }) {
  const cards = Object.entries(byColumn)
    .filter(([, found]) => found.length)
    .map(([column, found]) => {
      const names = Object.keys(found[0].metrics);
      const cell = ({ metrics, intervals }, name) =>
        number(metrics[name]) + (intervals[name] ? ` (${rangeOf(intervals[name])})` : "");
      const rows = found.map((one) => [
        String(one.value),
        number(one.samples),
        ...names.map((name) => cell(one, name)),
      ]);
      return card("", "", table([column, "samples", ...names], rows));
    });
  return cards.length > 0 && section("slices", "Slices", cards);
}
