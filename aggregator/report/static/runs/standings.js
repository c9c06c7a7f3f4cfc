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

// The sample count that most of the work went into, so that smoke tests never set it.
export function usualSamples(evaluations) {
  const totals = [...Map.groupBy(evaluations, (one) => one.samples)];
  return totals.sort(([a, ofA], [b, ofB]) => b * ofB.length - a * ofA.length || b - a)[0]?.[0];
}

// As `best_step` in aggregator/results/leading.py, for any metric and direction that the reader
// picks: the earliest wins a tie, and only values that were made as the last one was, and over the
// usual number of samples, take part.
export function bestOf(evaluations, metric, higher) {
  if (higher === null) return undefined;
  const scored = evaluations.filter((one) => scoreOf(one, metric) !== null);
  const merit = (one) => (higher ? 1 : -1) * scoreOf(one, metric);
  const alike = scored.filter((one) => methodOf(one, metric) === methodOf(scored.at(-1), metric));
  const usual = usualSamples(alike);
  return alike
    .filter((one) => one.samples === usual)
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

export function stateOf({ state, ranks, progress }) {
  if (state !== "waiting") return state;
  const has = (wanted) => ranks.some((rank) => rank.state === wanted);
  const busy = ranks.filter((rank) => rank.state === "running" || rank.state === "live");
  // The first batch may take any time.
  if (busy.length > 0)
    return busy.every((rank) => rank.idle_seconds && rank.rows) ? "stalled" : "running";
  if (has("unknown")) return "unknown";
  return has("silent") || (has("gone") && progress.done < progress.size) ? "stopped" : state;
}

export function filtered(runs, text) {
  const words = text.toLowerCase().split(/\s+/);
  return runs.filter(({ run, last }) =>
    words.every((word) => run.toLowerCase().includes(word) || stateOf(last) === word),
  );
}

// `column` is run, state, best, latest, or "at." and a metric. Runs with no value come last.
// Values are sorted within each recipe and sample count.
export function sorted(runs, { column, descending }, metric) {
  const isOther = column !== "best" && column !== "latest";
  const [pick, key] = isOther ? ["shown", column.slice("at.".length)] : [column, metric];
  const cellOf = (one) => {
    if (column === "run") return one.run;
    if (column === "state") return stateOf(one.last);
    return scoreOf(one[pick], key);
  };
  const usual = usualSamples(runs.map((one) => one[pick]).filter(Boolean));
  const oddness = ({ samples }) => (samples === usual ? 0 : 1 / samples);
  return runs.toSorted((first, second) => {
    const [a, b] = [cellOf(first), cellOf(second)];
    if (a === null || b === null) return (a === null) - (b === null);
    const sign = descending ? -1 : 1;
    if (typeof a === "string") return sign * naturalOrder(a, b);
    const [one, other] = [methodOf(first[pick], key), methodOf(second[pick], key)];
    if (one !== other) return naturalOrder(one, other);
    return oddness(first[pick]) - oddness(second[pick]) || sign * (a - b);
  });
}
