// The confusion matrix, and its largest confusions as a list that a keyboard can reach.

import { asLabel, category, chart, colour, quantity } from "./chart.js";
import { button, card, element } from "./elements.js";
import { shortNames } from "./format.js";

const LISTED = 5;
const MOST_CLASSES_WITH_COUNTS = 12;
const compact = new Intl.NumberFormat("en-US", {
  notation: "compact",
  maximumSignificantDigits: 3,
});
const inFull = (count) =>
  count.toLocaleString("en-US", count < 100 ? { maximumSignificantDigits: 4 } : {});

function matrix(rows, order, cursor) {
  const hasCounts = order.length <= MOST_CLASSES_WITH_COUNTS;
  const short = shortNames(order, order.length > 6 ? 14 : 20);
  const label = (name) => asLabel(short.get(name));
  const domain = order.map(label);
  const isLong = domain.some((name) => name.length > 2);
  const axis = (field, title, more) =>
    category(field, { title, scale: { domain }, axis: { labelLimit: 0, ...more } });
  const values = rows.map((row, at) => ({
    at,
    row: label(row.target),
    column: label(row.pred),
    target: row.target,
    pred: row.pred,
    share: row.share,
    count: inFull(row.count),
    text: compact.format(row.count),
  }));
  const range = [colour("faint"), colour("accent")];
  const shade = { type: "sqrt", domain: [0, 1], range, interpolate: "rgb" };
  const ink = {
    condition: { test: "datum.share > 0.4", value: colour("card") },
    value: colour("ink"),
  };
  const counts = {
    mark: { type: "text", fontSize: order.length > 8 ? 9 : 11, cursor },
    encoding: { text: category("text"), color: ink },
  };
  return {
    height: 290,
    data: { values },
    encoding: {
      x: axis("column", "pred", { labelAngle: isLong ? -60 : 0 }),
      y: axis("row", "target"),
      tooltip: [
        ...["target", "pred", "count"].map((field) => category(field)),
        quantity("share", { format: ".1%" }),
      ],
    },
    layer: [
      {
        mark: { type: "rect", cursor },
        encoding: { color: quantity("share", { legend: null, scale: shade }) },
      },
      ...(hasCounts ? [counts] : []),
    ],
  };
}

function largest(rows, open) {
  const wrong = rows.filter((row) => row.target !== row.pred).sort((a, b) => b.count - a.count);
  const items = wrong.slice(0, LISTED).map((row) => {
    // Isolated, or two names in a right-to-left script would swap places around the arrow.
    const text = [element("bdi", "", row.target), " → ", element("bdi", "", row.pred)];
    const name = open ? button("link", () => open(row), text) : element("span", "", text);
    return element("li", "", name, element("b", "", inFull(row.count)));
  });
  const title = element("h3", "", "Largest confusions, target → pred");
  return items.length > 0 && element("div", "confusions", title, element("ol", "", items));
}

export function confusion({ title, note, rows, order }, openSamples) {
  const open = openSamples && ((row) => row && openSamples(row.cell));
  const drawn = chart(
    "confusion",
    () => matrix(rows, order, open ? "pointer" : "default"),
    (datum) => open?.(rows[datum.at]),
  );
  const node = card(title, note, element("div", "matrix", drawn, largest(rows, open)));
  node.classList.add("confusion");
  return node;
}
