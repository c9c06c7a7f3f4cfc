// Puts the page together. A live page asks again every second, and redraws only what changed.

import { coverage } from "./coverage.js";
import { directionsOf } from "./directions.js";
import { card, element, section } from "./elements.js";
import { labelOf } from "./format.js";
import { health } from "./health.js";
import { pictures } from "./pictures.js";
import { unfinished } from "./progress.js";
import { sampleCards } from "./samples.js";
import { slices } from "./slices.js";
import { remarks, tiles } from "./summary.js";
import { trends } from "./trends.js";
import { choose, chosen, chosenUnder, onChoice } from "./view.js";
import { worst } from "./worst.js";

const data = {
  evaluations: [],
  details: {},
  directions: {},
  ...JSON.parse(document.getElementById("data").textContent),
};
const slots = Object.fromEntries(
  ["header", "summary", "unfinished", "trends", "details", "samples"].map((name) => [
    name,
    element("div"),
  ]),
);
let offline = false;

function selected() {
  const known = data.evaluations.filter((one) =>
    data.live ? one.samples !== null : one.key in data.details,
  );
  return (
    data.evaluations.find((one) => one.key === chosen("key")) ??
    known.at(-1) ??
    data.evaluations.at(-1)
  );
}

function fill(name, inputs, build) {
  const [slot, state] = [slots[name], JSON.stringify(inputs)];
  if (slot.state === state) return;
  slot.state = state;
  slot.replaceChildren(...build().flat().filter(Boolean));
}

function header(evaluation) {
  const picker = element(
    "select",
    "",
    data.evaluations.map((one) => {
      const text = one.state === "complete" ? labelOf(one) : `${labelOf(one)} (${one.state})`;
      return new Option(text, one.key, false, one === evaluation);
    }),
  );
  picker.ariaLabel = "Evaluation";
  picker.onchange = () => choose({ key: picker.value });
  const status = offline ? "not connected" : data.live ? "Gatherless, live" : "Gatherless report";
  return element(
    "header",
    "",
    element("h1", "", data.title, element("small", "", status)),
    evaluation && picker,
  );
}

async function get(path) {
  try {
    const response = await fetch(path);
    offline = false;
    return response.ok ? await response.json() : null;
  } catch {
    offline = true;
    return null;
  }
}

async function fetchDetails(key) {
  data.details[key] = null;
  const found = await get(`api/evaluations/${key}/details`);
  if (found) data.details[key] = found;
  else setTimeout(() => delete data.details[key], 5000);
  show();
}

async function openSamples(evaluation, query) {
  const found = await get(
    `api/evaluations/${evaluation.key}/samples?${new URLSearchParams(query)}`,
  );
  if (found)
    slots.samples.replaceChildren(
      section("samples", found.title, card("", found.note, sampleCards(found))),
    );
}

function show() {
  const evaluation = selected();
  const details = data.details[evaluation?.key];
  const listed = data.evaluations.map((one) => [one.key, one.state]);
  fill("header", [listed, evaluation?.key, offline], () => [header(evaluation)]);
  fill(
    "unfinished",
    data.evaluations.filter((one) => one.error),
    () => [unfinished(data.evaluations)],
  );
  if (!evaluation)
    return fill("summary", null, () => [element("p", "soft", "No evaluations yet.")]);
  if (data.live && details === undefined && evaluation.samples !== null)
    fetchDetails(evaluation.key);
  fill("summary", [evaluation, Boolean(details)], () => [
    tiles(evaluation, details),
    remarks(evaluation, details),
  ]);
  fill("trends", [listed, evaluation.key], () => [trends(data.evaluations, evaluation)]);
  const page = {
    evaluation,
    live: data.live,
    ...directionsOf(data.directions[evaluation.name]),
    openSamples: data.live ? (query) => openSamples(evaluation, query) : null,
  };
  const choices = [chosenUnder("slice"), chosenUnder("better.")];
  fill("details", [evaluation.key, evaluation.state, Boolean(details), choices], () => {
    if (details)
      return [
        ...[pictures, slices, worst].map((part) => part(details, page)),
        ...[health, coverage].map((part) => part(details, evaluation)),
      ];
    const why = data.live
      ? "Reading the samples…"
      : "A report has the samples of the latest steps only. For this one, give its folder to `aggregator report`.";
    return [evaluation.samples !== null && element("p", "soft", why)];
  });
}

async function follow() {
  data.evaluations = (await get("api/evaluations")) ?? data.evaluations;
  show();
  setTimeout(follow, 1000);
}

document.title = `${data.title} - Gatherless`;
document.querySelector("main").replaceChildren(...Object.values(slots));
onChoice(show);
if (data.live) follow();
else show();
