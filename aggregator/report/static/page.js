// Puts the page together, and redraws the parts that a choice or an update has changed.

import { comparison } from "./comparison.js";
import { coverage } from "./coverage.js";
import { element, remark, reveal, waiting } from "./elements.js";
import { count, labelOf } from "./format.js";
import { health } from "./health.js";
import { pictures } from "./pictures.js";
import { latestSamples, running, stopped } from "./progress.js";
import { runsTable } from "./runs/table.js";
import { baselinePicker, rowOf, tasksTable } from "./runs/tasks.js";
import { trends } from "./runs/trends.js";
import { Catalogue } from "./shell/catalogue.js";
import { readChoices } from "./shell/choices.js";
import { header, warning } from "./shell/header.js";
import { metricsSideBySide, pairChooser, readPair } from "./shell/pair.js";
import { openSamples, samplesPanel, showSamples } from "./shell/samples_panel.js";
import { follow, renewing, replyCache } from "./shell/server.js";
import { Slot } from "./shell/slots.js";
import { slices } from "./slices.js";
import { summary } from "./summary.js";
import { choose, chosen, chosenUnder, directionsOf, onChoice } from "./view.js";
import { worst } from "./worst.js";

// Each section's function, and the prefixes of the reader's choices that redraw it.
const SECTIONS = {
  pictures: [pictures],
  slices: [slices, "slice", "better.", "metric"],
  worst: [worst, "better.", "metric", "valueless"],
  health: [health],
  coverage: [coverage],
};
const ABOVE = ["warning", "header", "running", "tasks", "runs", "trends", "pair", "comparison"];
const slots = Object.fromEntries(
  [...ABOVE, "summary", "latest", "absent", ...Object.keys(SECTIONS), "stopped"].map((name) => [
    name,
    new Slot(),
  ]),
);
const given = JSON.parse(document.getElementById("data").textContent);
const data = { directions: {}, leading: {}, ...given };
const connection = { problem: null, updatedAt: null };
const catalogue = new Catalogue();
const pending = [];
const ask = replyCache(draw);
// Counts what `renewing` has to tell, so that the parts that ask it are redrawn.
let renewals = 0;
const [askTable, askAgainst, askLatest] = [0, 1, 2].map(() =>
  renewing(() => {
    renewals += 1;
    draw();
  }),
);
// A reload keeps its place, and a link opens at what it names.
let isLinked =
  chosen("key") !== null && performance.getEntriesByType("navigation")[0]?.type === "navigate";
const revealLinked = () => reveal(chosen("b") === null ? "evaluation" : "pair");

function detailsOf(one) {
  if (!one || one.samples === null) return null;
  if (data.live) return ask(`api/evaluations/${one.key}/details`, one.version);
  return { found: data.details[one.key] };
}

function leftOut({ quoted }) {
  const kept = count(Object.keys(data.details).length, "evaluation");
  const results = quoted.results ? ` --results ${quoted.results}` : "";
  const flags = data.flags.report && ` ${data.flags.report}`;
  return [
    remark(
      "",
      `This report has the charts and samples of ${kept}: the best and latest steps, of the best runs first. For this one, run:`,
    ),
    element("pre", "command", `aggregator report ${quoted.path}${results}${flags} -o step.html`),
  ];
}

// The metric that is looked at, if the open evaluation has it.
const metricOf = ({ open, metric }) =>
  open && Object.hasOwn(open.metrics, metric) ? metric : null;

// A slice's `query` names the metric that the slices were listed by.
function samplesPath(view, query) {
  const full = new URLSearchParams(query);
  if (!full.has("metric")) full.set("metric", metricOf(view) ?? "");
  return `api/evaluations/${view.open.key}/samples?${full}`;
}

function drawDetails(view, reply) {
  const { open, directions } = view;
  const { found, error } = reply ?? {};
  const inputs = [open?.key, open?.version, Boolean(reply), Boolean(found), error, found?.damage];
  const loading = Boolean(data.live && reply && !found && !error);
  slots.absent.replace(inputs, () => {
    if (!reply || found) return [];
    return data.live ? [waiting(reply, "Reading the samples…")] : leftOut(open);
  });
  const page = {
    evaluation: open,
    live: data.live,
    ...directions,
    metric: metricOf(view),
    samplesPath: data.live ? (query) => samplesPath(view, query) : null,
    openSamples: data.live ? openSamples : null,
  };
  for (const [name, [build, ...prefixes]] of Object.entries(SECTIONS)) {
    const choices = prefixes.length > 0 && [prefixes.map(chosenUnder), data.directions[open?.name]];
    slots[name].replace([inputs, choices], () => [found && build(found, page)], loading);
  }
}

function drawComparison({ sides, isReady }) {
  if (!isReady) return slots.comparison.replace(null, () => []);
  const [a, b] = sides;
  const { higherIsBetter } = directionsOf({
    ...data.directions[b.name],
    ...data.directions[a.name],
  });
  const inputs = [
    a.key,
    b.key,
    a.version,
    b.version,
    chosenUnder("better."),
    chosenUnder("flips."),
  ];
  if (!data.live)
    return slots.comparison.replace(inputs, () => [metricsSideBySide(sides, data.flags.compare)]);
  const path = `api/compare?a=${a.key}&b=${b.key}`;
  const reply = ask(path, [a.version, b.version]);
  slots.comparison.replace(
    [inputs, reply.error],
    () => [
      reply.found
        ? comparison(reply.found, { higherIsBetter, path })
        : waiting(reply, "Pairing the samples…"),
    ],
    !reply.found && !reply.error,
  );
}

function drawSamples(view = {}) {
  const { open, directions } = view;
  const query = data.live && open ? chosen("samples") : null;
  const path = query && samplesPath(view, query);
  showSamples(path, open?.version, path && ask(path, open.version), directions);
}

function againstBaseline(one, open) {
  const peers = catalogue.all.filter((other) => other.name === one.name);
  const complete = peers.filter((other) => other.state === "complete");
  const row = chosen("baseline");
  if (!complete.length && !row) return null;
  const picker = baselinePicker(peers, open);
  const base = complete.findLast((other) => rowOf(other) === row);
  if (!base) return { picker, reply: row && { error: `${row} has no complete ${one.name}.` } };
  const path = `api/evaluations/${one.key}/against?a=${base.key}`;
  const reply = askAgainst(path, `${base.version} ${one.estimate.note}`);
  return { picker, reply, label: labelOf(base), ...directionsOf(data.directions[one.name]) };
}

function drawTasks(view, choices) {
  const { all, scoresRevision } = catalogue;
  slots.tasks.patch([scoresRevision, choices, renewals], () => {
    if (all.every((one) => one.name === all[0].name)) return [];
    const path = `api/table?${new URLSearchParams({ baseline: chosen("baseline") ?? "" })}`;
    const reply = data.live ? askTable(path, scoresRevision) : data.tasks;
    return [tasksTable(reply, catalogue, view, data.live)];
  });
}

function drawLatest({ open }) {
  const isShown = data.live && open?.resumable && open.samples === null && open.progress;
  const reply = isShown && askLatest(`api/evaluations/${open.key}/latest`, open.progress.done);
  const inputs = reply && [open.key, reply.version, reply.error];
  slots.latest.replace(inputs, () => [reply && latestSamples(reply)]);
}

function drawStatus() {
  const { problem, updatedAt } = connection;
  slots.warning.patch([problem, problem && updatedAt], () => [warning(connection)]);
  slots.header.patch([catalogue.revision, !problem], () => [header(data, catalogue.all, !problem)]);
}

function draw() {
  drawStatus();
  const { all, revision } = catalogue;
  if (all.length === 0) {
    for (const name of Object.keys(slots).slice(ABOVE.indexOf("running")))
      slots[name].replace(null, () => []);
    const read = pending.reduce((sum, one) => sum + one.changed.length, 0);
    const loading = read
      ? `Reading the directory: ${count(read, "evaluation")} so far…`
      : "Loading…";
    const text = revision ? "No evaluations yet." : loading;
    slots.absent.replace(text, () => [element("p", "", text)]);
    return drawSamples();
  }
  const view = readChoices(data, catalogue);
  // Setting a default draws the page.
  if (choose(view.defaults, { replace: true })) return;
  const [pair, reply] = [readPair(catalogue), detailsOf(view.open)];
  const choices = [location.hash, data.directions];
  const inputs = [revision, choices];
  const against = (one) => againstBaseline(one, view.open);
  slots.running.patch([inputs, renewals], () => [running(all, data.live, view.show, against)]);
  drawTasks(view, choices);
  slots.runs.patch(inputs, () => [runsTable(view, all, pair)]);
  const drawn = [catalogue.scoresRevision, view.rows.map((one) => one.run), view.runs.length];
  slots.trends.patch([drawn, view.open?.key, choices], () => [trends(view)]);
  slots.summary.patch([inputs, renewals, Boolean(reply?.found), reply?.found?.damage], () => [
    summary(view, reply?.found, pair, against),
  ]);
  slots.pair.patch(inputs, () => [pairChooser(pair, view.show)]);
  slots.stopped.patch([revision, view.name], () => [stopped(all, view.show)]);
  drawComparison(pair);
  drawDetails(view, reply);
  drawLatest(view);
  drawSamples(view);
  if (isLinked) revealLinked();
  // A part that arrives later moves the rest, or makes the page long enough to scroll.
  isLinked &&= document.querySelector("main .awaited") !== null;
}

function onChanges(changes) {
  const before = JSON.stringify([catalogue.revision, data.directions]);
  // A daemon that has just started knows only a part, which would pass for the whole.
  pending.push(changes);
  if (!changes.loading) {
    for (const one of pending.splice(0)) catalogue.update(one);
    data.directions = changes.directions;
    data.leading = changes.leading;
  }
  const isBehind = changes.loading && connection.updatedAt;
  connection.problem = changes.trouble ?? (isBehind ? "The daemon is starting again." : null);
  if (!changes.trouble && !changes.loading) connection.updatedAt = Date.now();
  const isSame = before === JSON.stringify([catalogue.revision, data.directions]);
  if (isSame && catalogue.revision) drawStatus();
  else draw();
}

function onProblem(problem) {
  connection.problem = problem;
  drawStatus();
}

document.title = `${data.title} - Gatherless`;
document
  .querySelector("main")
  .replaceChildren(...Object.values(slots).map((slot) => slot.node), samplesPanel);
onChoice(draw);
addEventListener("hashchange", ({ oldURL }) => {
  if (new URLSearchParams(new URL(oldURL).hash.slice(1)).get("key") !== chosen("key"))
    revealLinked();
});
for (const type of ["wheel", "pointerdown", "keydown"])
  addEventListener(type, () => {
    isLinked = false; // the reader has taken over
  });
if (data.live) follow(onChanges, onProblem);
else catalogue.update({ reset: true, changed: data.evaluations });
draw();
