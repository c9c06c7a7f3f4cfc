// Each run's best and latest step by one metric, and the order of the runs.

import { naturalOrder } from "../format.js";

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

// The earliest wins a tie. With no direction there is no best.
export function bestOf(evaluations, metric, higher) {
  if (higher === null) return undefined;
  let [best, most] = [undefined, -Infinity];
  for (const one of evaluations) {
    const value = scoreOf(one, metric);
    if (value !== null && (higher ? value : -value) > most)
      [best, most] = [one, higher ? value : -value];
  }
  return best;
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
export function sorted(runs, { column, descending }, metric) {
  const cellOf = (one) => {
    if (column === "run") return one.run;
    if (column === "state") return stateOf(one.last);
    if (column === "best" || column === "latest") return scoreOf(one[column], metric);
    return scoreOf(one.shown, column.slice("at.".length));
  };
  return runs.toSorted((first, second) => {
    const [a, b] = [cellOf(first), cellOf(second)];
    if (a === null || b === null) return (a === null) - (b === null);
    return (typeof a === "string" ? naturalOrder(a, b) : a - b) * (descending ? -1 : 1);
  });
}
