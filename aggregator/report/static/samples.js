// Draws what aggregator/report/samples/cards.py builds: one card for each sample.

import { element } from "./elements.js";
import { number } from "./format.js";

export function sampleCards(found) {
  return element(
    "div",
    "samples",
    found.rows.map((row) => sampleCard(found, row)),
  );
}

export function sampleCard(found, row) {
  const value = element(
    "span",
    "sample-value",
    `${found.measure} `,
    element("b", "", number(row.value)),
  );
  const head = element(
    "div",
    "sample-head",
    element("b", "sample-id", row.id),
    found.measure && value,
  );
  const fields = row.fields.flatMap((field, at) => [
    element("dt", "", found.columns[at]),
    element(
      "dd",
      "",
      field.image
        ? Object.assign(element("img"), { src: field.image, alt: "thumbnail" })
        : field.text,
    ),
  ]);
  return element("article", "sample", head, element("dl", "sample-fields", fields));
}
