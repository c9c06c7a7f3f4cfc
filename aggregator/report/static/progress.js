// The evaluations that have no result: how far those that run have come, and why others stopped.

import { badge, button, element, having, section, soft, table } from "./elements.js";
import { count, duration, labelOf, number, rangeOf } from "./format.js";
import { stateOf } from "./runs/standings.js";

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

function estimate({ estimate: found, resumable }, most) {
  const values = Object.entries(found?.metrics ?? {});
  if (values.length === 0) {
    const why = resumable
      ? "No estimate yet. It needs 20 batches in a random order, and a metric that they can estimate."
      : "No estimate: only an evaluation with resume= takes its samples in a random order.";
    return soft(found ? `No estimate yet. ${found.note}` : why);
  }
  const figure = ([name, value]) => {
    const ends = found.intervals[name];
    const range = ends ? `95% interval: ${rangeOf(ends)}` : "no interval yet";
    const parts = [element("span", "", name), element("b", "", `≈ ${number(value)}`)];
    return element("div", "tile", parts, element("span", "", range));
  };
  const more =
    values.length > most && ` Open it for ${count(values.length - most, "more metric")}.`;
  return element(
    "div",
    "estimate",
    element("p", "", badge("provisional"), " This is an estimate, not the result."),
    element("div", "values", values.slice(0, most).map(figure)),
    soft(found.note, more),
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
export function progressOf(one, most) {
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
    isEstimated && estimate(one, most === Infinity ? most : ESTIMATED),
    ...ranks(one, most),
  ];
}

function entry(one, show, ...children) {
  const open = () => {
    show(one);
    document.getElementById("evaluation").scrollIntoView();
  };
  const value = one.resume && ` ${one.resume}`;
  const title = element("h3", "", button("link", open, labelOf(one)), value);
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

export function running(evaluations, live, show) {
  const isBusy = (one) => ["running", "stalled"].includes(stateOf(one));
  const found = evaluations.filter(isRunning).sort((a, b) => isBusy(b) - isBusy(a));
  const entries = found.map((one) =>
    entry(one, show, progressOf(one, found.length > WITH_RANKS ? 0 : SLOWEST)),
  );
  const title = found.every(isBusy) ? "Running" : "Unfinished";
  return list("running", live ? title : "Unfinished when this report was made", entries);
}

export function stopped(evaluations, show) {
  const entries = evaluations.filter(hasStopped).map((one) => entry(one, show, progressOf(one, 0)));
  return list("stopped", "Failed or abandoned", entries);
}
