// Where each rank's time went. The slowest rank comes first.

import { category, chart, quantity } from "./chart.js";
import { card, element, section, table } from "./elements.js";
import { number } from "./format.js";

const time = (rows, who) => ({
  data: { values: rows },
  height: Math.min(260, 22 * new Set(rows.map((row) => row.rank)).size),
  mark: { type: "bar", tooltip: true },
  encoding: {
    y: { field: "rank", title: who, type: "ordinal", sort: null, axis: { labelOverlap: true } },
    x: quantity("seconds", { axis: { tickCount: 5 } }),
    color: category("part", {
      title: null,
      scale: {
        domain: ["model", "data", "log", "data and model"].filter((part) =>
          rows.some((row) => row.part === part),
        ),
      },
    }),
  },
});

export function health({ health: { ranks } }, { evaluation }) {
  const seconds = (value) =>
    value === null
      ? "unknown"
      : value < 1
        ? `${(1000 * value).toFixed(1)} ms`
        : `${value.toFixed(2)} s`;
  const parts = ranks.flatMap(({ rank, ...one }) =>
    Object.entries(
      one.data_seconds === null
        ? { "data and model": one.wall_seconds - one.log_seconds, log: one.log_seconds }
        : { model: one.model_seconds, data: one.data_seconds, log: one.log_seconds },
    ).map(([part, value]) => ({ rank, part, seconds: value })),
  );
  const rows = ranks.map((one) => [
    one.rank,
    ...["wall", "data", "model", "log"].map((part) => seconds(one[`${part}_seconds`])),
    number(one.samples),
    one.host,
  ]);
  const [who, title] = evaluation.resumable ? ["worker", "Workers"] : ["rank", "Rank health"];
  const note =
    ranks.length < evaluation.world_size
      ? `The slowest ${ranks.length} of ${number(evaluation.world_size)} ${who}s.`
      : "The slowest first.";
  const drawn = chart("time", () => time(parts, who));
  const listed = table([who, "wall", "data", "model", "log", "samples", "host"], rows);
  const grid = element("div", "grid", card("", "", drawn), card("", note, listed));
  grid.style.setProperty("--column", "520px");
  return ranks.length > 0 && section("health", title, grid);
}
