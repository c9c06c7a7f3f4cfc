// Draws what aggregator/report/samples/cards.py builds.

import { element, table } from "./elements.js";
import { number } from "./format.js";

export function sampleCards(found) {
  const cell = (field) =>
    field.image
      ? Object.assign(element("img"), { src: field.image, alt: "thumbnail" })
      : element("div", "text", field.text);
  const value = (one) => (found.measure ? [one] : []);
  const rows = found.rows.map((row) => [
    row.id,
    row.rank,
    ...value(number(row.value)),
    ...row.fields.map(cell),
  ]);
  return table(["id", "rank", ...value(found.measure), ...found.columns], rows);
}
