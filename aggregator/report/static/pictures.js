// Each task's own charts, from aggregator/report/chart_data.py.

import { category, chart, colour, quantity, share } from "./chart.js";
import { card, element, section } from "./elements.js";

const diagonal = () => ({
  data: { values: [{ at: 0 }, { at: 1 }] },
  mark: { type: "line", color: colour("soft"), strokeDash: [3, 4], strokeWidth: 1 },
  encoding: {
    x: { field: "at", type: "quantitative", title: null },
    y: { field: "at", type: "quantitative", title: null },
  },
});
const curve = (x, y) => ({
  mark: { type: "line", tooltip: true },
  encoding: { x: share(x), y: share(y), color: category("class"), order: quantity("recall") },
});

const CHARTS = {
  confusion: ({ order }) => ({
    height: 290,
    encoding: {
      x: category("pred", {
        scale: { domain: order },
        axis: { labelLimit: 70, labelAngle: order.some((n) => n.length > 2) ? -60 : 0 },
      }),
      y: category("target", { scale: { domain: order }, axis: { labelLimit: 80 } }),
      tooltip: [
        category("target"),
        category("pred"),
        quantity("count"),
        quantity("share", { format: ".1%" }),
      ],
    },
    layer: [
      {
        mark: "rect",
        encoding: {
          color: quantity("share", {
            legend: null,
            scale: {
              type: "sqrt",
              domain: [0, 1],
              range: [colour("faint"), colour("accent")],
              interpolate: "rgb",
            },
          }),
        },
      },
      ...(order.length > 12
        ? []
        : [
            {
              mark: { type: "text", fontSize: 10 },
              encoding: {
                text: quantity("count", { format: ".3~s" }),
                color: {
                  condition: { test: "datum.share > 0.4", value: colour("card") },
                  value: colour("ink"),
                },
              },
            },
          ]),
    ],
  }),
  classes: ({ rows }) => ({
    height: Math.max(250, 12 * rows.length),
    mark: { type: "bar", tooltip: true },
    encoding: {
      y: category("class", { sort: null, title: null, axis: { labelLimit: 110 } }),
      x: share("value", { title: null }),
    },
  }),
  pr: () => curve("recall", "precision"),
  roc: ({ rows }) => {
    const corners = (at) =>
      [...new Set(rows.map((row) => row.class))].map((name) => ({
        class: name,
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

export function pictures({ pictures: found }) {
  const cards = found.map((picture) =>
    card(
      picture.title,
      picture.note,
      chart(picture.kind, () => ({
        data: { values: picture.rows },
        ...CHARTS[picture.kind](picture),
      })),
    ),
  );
  return (
    cards.length > 0 && section("pictures", "Where it goes wrong", element("div", "grid", cards))
  );
}
