// Each run's best and latest step by one metric, and the order of the runs.

import { naturalOrder } from "../format.js";
import { methodOf } from "./recipes.js";

// Only a complete evaluation's numbers count.
export function scoreOf(one, metric) {
  const value = one?.state === "complete" ? one.metrics[metric] : null;
  return Number.isFinite(value) ? value : null;
}

// Those that most evaluations have come first.
export function metricsOf(evaluations) {
  const counts = new Map();
  for (const one of evaluations)
    if (one.state === "complete")
      for (const metric of Object.keys(one.metrics))
        counts.set(metric, (counts.get(metric) ?? 0) + 1);
  return [...counts.keys()].sort((a, b) => counts.get(b) - counts.get(a));
}

// As `best_step` in aggregator/planning/leading.py, for any metric and direction that the reader
// picks: the earliest wins a tie, and only values that were made as the last one was take part.
export function bestOf(evaluations, metric, higher) {
  if (higher === null) return undefined;
  const scored = evaluations.filter((one) => scoreOf(one, metric) !== null);
  const merit = (one) => (higher ? 1 : -1) * scoreOf(one, metric);
  return scored
    .filter((one) => methodOf(one, metric) === methodOf(scored.at(-1), metric))
    .reduce((best, one) => (best && merit(best) >= merit(one) ? best : one), undefined);
}

// `evaluations` have one name, and are in order. `shown` is the step that a run's row opens.
export function runsOf(evaluations, metric, higher) {
  return [...Map.groupBy(evaluations, (one) => one.run)].map(([run, steps]) => {
    const best = bestOf(steps, metric, higher);
    const latest = steps.findLast((one) => one.state === "complete");
    return { run, steps, best, latest, last: steps.at(-1), shown: best ?? latest ?? steps.at(-1) };
  });
}

export function stateOf({ state, ranks }) {
  const isBusy = (rank) => rank.state === "running" || rank.state === "live";
  return state === "waiting" && ranks.some(isBusy) ? "running" : state;
}

export function filtered(runs, text) {
  const words = text.toLowerCase().split(/\s+/);
  return runs.filter(({ run, last }) =>
    words.every((word) => run.toLowerCase().includes(word) || stateOf(last) === word),
  );
}

// `column` is run, state, best, latest, or "at." and a metric. Runs with no value come last.
// Values are sorted within each recipe.
export function sorted(runs, { column, descending }, metric) {
  const isOther = column !== "best" && column !== "latest";
  const [pick, key] = isOther ? ["shown", column.slice("at.".length)] : [column, metric];
  const cellOf = (one) => {
    if (column === "run") return one.run;
    if (column === "state") return stateOf(one.last);
    return scoreOf(one[pick], key);
  };
  return runs.toSorted((first, second) => {
    const [a, b] = [cellOf(first), cellOf(second)];
    if (a === null || b === null) return (a === null) - (b === null);
    const sign = descending ? -1 : 1;
    if (typeof a === "string") return sign * naturalOrder(a, b);
    const [one, other] = [methodOf(first[pick], key), methodOf(second[pick], key)];
    return one === other ? sign * (a - b) : naturalOrder(one, other);
  });
}
