// Each task's own charts, from aggregator/report/chart_data.py.

import { asLabel, category, chart, colour, quantity, share } from "./chart.js";
import { confusion } from "./confusion.js";
import { card, element, section } from "./elements.js";
import { number, shortNames } from "./format.js";

const diagonal = () => ({
  data: { values: [{ at: 0 }, { at: 1 }] },
  mark: { type: "line", color: colour("soft"), strokeDash: [3, 4], strokeWidth: 1 },
  encoding: {
    x: { field: "at", type: "quantitative" },
    y: { field: "at", type: "quantitative" },
  },
});
const curve = (x, y) => ({
  mark: "line",
  encoding: {
    x: share(x),
    y: share(y),
    color: category("label", { title: null, legend: { columns: 2, labelLimit: 0 } }),
    order: quantity("recall"),
    tooltip: [category("class"), quantity(x), quantity(y)],
  },
});

const barText = (filter, place) => ({
  transform: [{ filter }],
  mark: { type: "text", fontSize: 10, ...place },
  encoding: { text: category("text") },
});

// Gives each row a `label`, which is its class's name or enough of it to tell it from the others.
function labelled(rows) {
  const short = shortNames(
    rows.flatMap((row) => row.class ?? []),
    22,
  );
  return rows.map((row) =>
    "class" in row ? { ...row, label: asLabel(short.get(row.class)) } : row,
  );
}

const CHARTS = {
  classes: ({ rows }) => ({
    height: Math.max(250, 14 * rows.length),
    data: { values: rows.map((row) => ({ ...row, text: number(row.value) })) },
    encoding: {
      y: category("label", {
        scale: { domain: rows.map((row) => row.label) },
        title: null,
        axis: { labelLimit: 0 },
      }),
      x: share("value", { title: null, axis: { tickCount: 5 } }),
      tooltip: [category("class"), quantity("value")],
    },
    layer: [
      { mark: "bar" },
      barText("datum.value <= 0.5", { align: "left", dx: 4, color: colour("ink") }),
      barText("datum.value > 0.5", { align: "right", dx: -4, color: colour("card") }),
    ],
  }),
  pr: () => curve("recall", "precision"),
  roc: ({ rows }) => {
    const corners = (at) =>
      [...new Map(rows.map((row) => [row.class, row])).values()].map((row) => ({
        ...row,
        recall: at,
        false_positive_rate: at,
      }));
    return {
      data: { values: structuredClone([...corners(0), ...rows, ...corners(1)]) },
      layer: [curve("false_positive_rate", "recall"), diagonal()],
    };
  },
  calibration: () => ({
    layer: [
      { mark: "line", encoding: { x: share("confidence"), y: share("observed") } },
      {
        mark: { type: "circle", tooltip: true, opacity: 0.9 },
        encoding: {
          x: share("confidence"),
          y: share("observed"),
          size: quantity("samples", { legend: null, scale: { range: [15, 220] } }),
        },
      },
      diagonal(),
    ],
  }),
  residuals: () => ({
    mark: { type: "circle", opacity: 0.45, size: 18, tooltip: true },
    encoding: { x: quantity("pred", { scale: { zero: false } }), y: quantity("residual") },
  }),
};

function plain({ kind, title, note, rows: given }) {
  const rows = labelled(given);
  return card(
    title,
    note,
    chart(kind, () => ({ data: { values: rows }, ...CHARTS[kind]({ rows }) })),
  );
}

export function pictures({ pictures: found }, { openSamples }) {
  const cards = found.map((one) =>
    one.kind === "confusion" ? confusion(one, openSamples) : plain(one),
  );
  return (
    cards.length > 0 && section("pictures", "Where it goes wrong", element("div", "grid", cards))
  );
}
