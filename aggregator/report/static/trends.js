// Each metric over the steps.

import { category, chart, quantity } from "./chart.js";
import { card, element, section } from "./elements.js";
import { seriesOf } from "./format.js";

const trend = ({ rows, several }) => ({
  height: 110,
  mark: { type: "line", point: rows.length < 120, tooltip: true },
  encoding: {
    x: quantity("step", {
      axis: {
        tickMinStep: 1,
        tickCount: Math.min(4, new Set(rows.map((row) => row.step)).size - 1 || 1),
        grid: false,
        format: "d",
      },
      scale: { zero: false, nice: false },
    }),
    y: quantity("value", {
      title: null,
      scale: { zero: false },
      axis: { tickCount: 4, format: ".4~g" },
    }),
    ...(several && { color: category("series", { title: null }) }),
  },
});

export function trends(evaluations, selected) {
  const peers = evaluations.filter((one) => one.name === selected.name && one.state === "complete");
  if (peers.length < 2) return null;
  const several = new Set(peers.map(seriesOf)).size > 1;
  const names = Object.keys(
    (selected.state === "complete" ? selected : peers.at(-1)).metrics,
  ).slice(0, 12);
  const cards = names.flatMap((name) => {
    const rows = peers
      .filter((one) => typeof one.metrics[name] === "number")
      .map((one) => ({ series: one.run, step: one.step, value: one.metrics[name] }));
    return rows.length > 1
      ? [
          card(
            name,
            "",
            chart("trend", () => ({ data: { values: rows }, ...trend({ rows, several }) })),
          ),
        ]
      : [];
  });
  return cards.length > 0 && section("trends", "Over steps", element("div", "grid trends", cards));
}
