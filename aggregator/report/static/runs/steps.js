// Picks a step of the open run, with the values of those around it.

import { button, element, having, remark } from "../elements.js";
import { count, numberAmong } from "../format.js";
import { sampleCounts } from "./recipes.js";
import { scoreOf, stateOf } from "./standings.js";

const NEARBY = 5;

export function stepPicker({ runs, open, metric, show }) {
  const { steps, best, latest } = runs.find((one) => one.run === open.run);
  if (steps.length < 2) return [];
  const at = steps.indexOf(open);
  const first = Math.max(0, Math.min(at - Math.floor(NEARBY / 2), steps.length - NEARBY));
  const nearby = steps.slice(first, first + NEARBY);
  const format = numberAmong(
    nearby.map((one) => scoreOf(one, metric)),
    6,
  );
  const isUneven = sampleCounts([{ steps }]).length > 1;
  const chip = (one) => {
    const value = one.state === "complete" ? format(scoreOf(one, metric)) : stateOf(one);
    const label = element("small", "at", `${one.step}`, one === best && " ★");
    const size = isUneven && one.samples && element("small", "at", count(one.samples, "sample"));
    return having(
      button("chip", () => show(one), label, value, size),
      {
        "data-key": one.key,
        "aria-label": `step ${one.step}: ${value}`,
        "aria-pressed": String(one === open),
      },
    );
  };
  const slider = having(element("input"), {
    type: "range",
    "aria-label": "Step",
    "aria-valuetext": `step ${open.step}`,
    max: steps.length - 1,
    value: at,
    oninput: ({ target }) => {
      const one = steps[target.value];
      target.nextSibling.textContent = `step ${one.step}: ${format(scoreOf(one, metric))}`;
    },
    onchange: ({ target }) => show(steps[target.value]),
  });
  const jump = (one, text) => one && button("jump", () => show(one), `${text}: step ${one.step}`);
  return [
    element(
      "div",
      "controls steps",
      element("span", "chips", nearby.map(chip)),
      steps.length > NEARBY &&
        element("span", "slider", slider, element("output", "soft", `${steps.length} steps`)),
      jump(best, "★ Best"),
      jump(latest, "Latest"),
    ),
    latest?.step > open.step &&
      remark(
        "note newer",
        "This run has a newer step. ",
        button("link", () => show(latest), `Open step ${latest.step}`),
      ),
  ];
}
