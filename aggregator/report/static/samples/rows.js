// A short table of classes, values or documents, with a mark on some rows.

import { element, having } from "../elements.js";

// Only longer cells may wrap, since a number over two lines reads as two.
const SHORT = 11;

const cell = (text) => element("td", text.length > SHORT && "long", text);

export function rows({ header, rows: listed }) {
  const line = ({ gap, cells, mark, share }) => {
    if (gap)
      return element("tr", "", having(element("td", "is-gap", gap), { colspan: header.length }));
    const row = element("tr", mark && `marked is-${mark}`, cells.map(cell));
    if (share) row.style.setProperty("--share", `${100 * share}%`);
    return row;
  };
  const head =
    header &&
    element(
      "thead",
      "",
      element(
        "tr",
        "",
        header.map((name) => element("th", "", name)),
      ),
    );
  return (
    listed.length > 0 &&
    element("table", "sample-rows", head, element("tbody", "", listed.map(line)))
  );
}
