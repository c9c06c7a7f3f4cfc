// The evaluations that have no result: how far those that run have come, and why others stopped.

import { badge, button, element, having, section, table } from "./elements.js";
import { count, duration, labelOf, number } from "./format.js";
import { stateOf } from "./runs/standings.js";

const SLOWEST = 4;
const WITH_RANKS = 3;
const URGENCY = { aborted: 0, silent: 1, "not started": 2, running: 3, live: 3 };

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

function ranks(one, most) {
  const who = one.resumable ? "worker" : "rank";
  const pace = (rank) => (one.resumable ? rank.rows / (rank.elapsed_seconds || 1) : rank.rows);
  const urgency = (rank) => URGENCY[rank.state] ?? 4;
  const rows = one.ranks
    .toSorted((a, b) => urgency(a) - urgency(b) || pace(a) - pace(b))
    .slice(0, most)
    .map((rank) => [
      rank.rank,
      [rank.expected > 0 && bar(rank.rows, rank.expected, `Rank ${rank.rank}`), number(rank.rows)],
      badge(rank.state),
      duration(rank.elapsed_seconds),
      rank.host,
    ]);
  const all = one.ranks.length + one.more_ranks;
  return rows.length > 0
    ? [
        table([who, one.resumable ? "samples" : "rows", "state", "elapsed", "host"], rows),
        rows.length < all && element("p", "", `The slowest ${rows.length} of ${count(all, who)}.`),
      ]
    : [];
}

export function progressOf(one, mostRanks) {
  // While every rank goes on or is done, the text would only repeat the table.
  const isWell = (rank) => rank.state === "running" || rank.state === "committed";
  const isPlain = stateOf(one) === "running" && one.ranks.every(isWell);
  return [
    total(one),
    !isPlain && element("p", "why", badge(stateOf(one)), " ", one.error),
    ...ranks(one, mostRanks),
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
  const box = element("div", "card", element("div", "scroll", entries));
  return entries.length > 0 && section(id, `${title} (${number(entries.length)})`, box);
}

export function running(evaluations, live, show) {
  const isBusy = (one) => stateOf(one) === "running";
  const found = evaluations.filter(isRunning).sort((a, b) => isBusy(b) - isBusy(a));
  const entries = found.map((one) =>
    entry(one, show, progressOf(one, found.length > WITH_RANKS ? 0 : SLOWEST)),
  );
  return list("running", live ? "Running" : "Unfinished when this report was made", entries);
}

export function stopped(evaluations, show) {
  const entries = evaluations.filter(hasStopped).map((one) => entry(one, show, progressOf(one, 0)));
  return list("stopped", "Failed or abandoned", entries);
}
