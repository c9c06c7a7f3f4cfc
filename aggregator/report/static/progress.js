// The evaluations that have no result: how far those that run have come, and why others stopped.

import { differenceRow } from "./comparison.js";
import { badge, button, element, having, section, soft, table, waiting } from "./elements.js";
import { figures } from "./figures.js";
import { count, duration, labelOf, number, rangeOf } from "./format.js";
import { stateOf } from "./runs/standings.js";
import { sampleCards } from "./samples.js";

const SLOWEST = 4;
const ESTIMATED = 4;
const WITH_RANKS = 3;

export const isRunning = (one) => one.state === "waiting";
export const hasStopped = (one) => one.state === "failed" || one.state === "abandoned";

const bar = (value, max, label) => having(element("progress"), { max, value, "aria-label": label });

function total({ progress, state, quiet_seconds: quiet }) {
  const silent = quiet > 0 && `silent for ${duration(quiet)}`;
  if (!progress) return silent && element("p", "total", silent);
  const { done, size, samples_per_second: rate, seconds_left: left } = progress;
  const goesOn = state === "waiting";
  const parts = [
    size
      ? `${number(done)} of ${count(size, "sample")} (${Math.floor((100 * done) / size)}%)`
      : `${count(done, "sample")}, of no declared size`,
    goesOn && rate > 0 && `${number(Number(rate.toPrecision(3)))} a second`,
    goesOn && left > 0 && `about ${duration(left)} left`,
    silent,
  ];
  return element(
    "p",
    "total",
    size > 0 && bar(done, size, "Samples done"),
    parts.filter(Boolean).join(" · "),
  );
}

// `reply` is from `against_baseline` in aggregator/report/unfinished.py.
function baseline({ picker, label, reply, higherIsBetter }, most) {
  if (!reply?.found) return [picker, reply && waiting(reply, "Pairing the samples…")];
  const { answer, samples, metrics } = reply.found;
  const rows = metrics.slice(0, most).map((one) => differenceRow(one, higherIsBetter));
  return [
    picker,
    element("p", "against", badge("provisional"), ` ${answer.replace(/: .*/, ".")}`),
    figures(["metric", "A: baseline", "B: this", "B − A", "95% interval", "0"], rows),
    soft(`A is ${label}. Both sides are over the same ${count(samples, "sample")}.`),
  ];
}

function estimate(one, most, against) {
  const { estimate: found, resumable } = one;
  const notes = Object.entries(found?.notes ?? {}).map(([names, text]) => `${names}: ${text}`);
  const values = Object.entries(found?.metrics ?? {});
  if (values.length === 0) {
    const why = resumable
      ? "No estimate yet. It needs 20 batches in a random order, and a metric that they can estimate."
      : "No estimate: only an evaluation with resume= takes its samples in a random order.";
    return soft(found ? ["No estimate yet.", found.note, ...notes].join(" ") : why);
  }
  const figure = ([name, value]) => {
    const ends = found.intervals[name];
    const range = ends ? `95% interval: ${rangeOf(ends)}` : "no interval yet";
    const parts = [element("span", "", name), element("b", "", `≈ ${number(value)}`)];
    return element("div", "tile", parts, element("span", "", range));
  };
  const more = values.length > most ? `${count(values.length - most, "more metric")} and ` : "";
  const paired = against?.(one);
  return element(
    "div",
    "estimate",
    element("p", "", badge("provisional"), " This is an estimate, not the result."),
    element("div", "values", values.slice(0, most).map(figure)),
    soft(found.note, most < Infinity && ` Open it for ${more}its latest samples.`),
    notes.slice(0, most).map((text) => soft(text)),
    paired && baseline(paired, most < Infinity ? 1 : most),
  );
}

function stateCell({ state, reason, idle_seconds: idle }) {
  const why = idle ? `Nothing logged for ${duration(idle)}` : state === "gone" && reason;
  return [badge(state), why && element("small", "why", why)];
}

// The summary has the worst ranks first.
function ranks(one, most) {
  const who = one.resumable ? "worker" : "rank";
  const rows = one.ranks
    .slice(0, most)
    .map((rank) => [
      rank.rank,
      [rank.expected > 0 && bar(rank.rows, rank.expected, `Rank ${rank.rank}`), number(rank.rows)],
      stateCell(rank),
      duration(rank.elapsed_seconds),
      rank.host,
    ]);
  const all = one.ranks.length + one.more_ranks;
  const cut = `${rows.length} of ${count(all, who)}, the dead and the slowest first.`;
  return rows.length > 0
    ? [
        table([who, one.resumable ? "samples" : "rows", "state", "elapsed", "host"], rows),
        rows.length < all && soft(cut),
      ]
    : [];
}

// `most` limits the ranks. Without a limit, every estimated metric is shown too.
// `against` pairs an estimate with the baseline.
export function progressOf(one, most, against) {
  // While every rank goes on or is done, the text would only repeat the table.
  const isWell = ({ state, idle_seconds: idle }) =>
    !idle && ["running", "committed"].includes(state);
  // The workers' text opens with the totals, which are drawn above it.
  const why = one.error?.replace(/^[\d,]+ [^.]* are done.*?\. /, "");
  const isPlain = stateOf(one) === "running" && one.ranks.every(isWell);
  // Only a report has `quoted`, and a report makes no estimates.
  const isEstimated = one.estimate || (!one.quoted && stateOf(one) === "running");
  return [
    total(one),
    !isPlain && element("p", "why", badge(stateOf(one)), " ", why),
    isEstimated && estimate(one, most === Infinity ? most : ESTIMATED, against),
    ...ranks(one, most),
  ];
}

function entry(one, show, ...children) {
  const value = one.resume && ` ${one.resume}`;
  const title = element(
    "h3",
    "",
    button("link", () => show(one), labelOf(one)),
    value,
  );
  return having(element("div", "entry", title, ...children), { "data-key": one.key });
}

function list(id, title, entries) {
  const box = element(
    "div",
    "card",
    element("div", entries.length > WITH_RANKS && "scroll", entries),
  );
  return entries.length > 0 && section(id, `${title} (${number(entries.length)})`, box);
}

export function running(evaluations, live, show, against) {
  const isBusy = (one) => ["running", "stalled"].includes(stateOf(one));
  const found = evaluations.filter(isRunning).sort((a, b) => isBusy(b) - isBusy(a));
  const entries = found.map((one) =>
    entry(one, show, progressOf(one, found.length > WITH_RANKS ? 0 : SLOWEST, against)),
  );
  const title = found.every(isBusy) ? "Running" : "Unfinished";
  return list("running", live ? title : "Unfinished when this report was made", entries);
}

export function latestSamples(reply) {
  const { found } = reply;
  const cards = found?.total
    ? [soft("These are the last that the workers have committed."), sampleCards(found)]
    : waiting(reply, found ? "No sample is committed yet." : "Reading the samples…");
  return section("latest", "Latest samples", cards);
}

export function stopped(evaluations, show) {
  const entries = evaluations.filter(hasStopped).map((one) => entry(one, show, progressOf(one, 0)));
  return list("stopped", "Failed or abandoned", entries);
}
