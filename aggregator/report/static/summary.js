// The open evaluation's numbers, with what was said of them.

import { button, element, having, remark, section } from "./elements.js";
import { count, labelOf, number, rangeOf } from "./format.js";
import { progressOf } from "./progress.js";
import { stepPicker } from "./runs/steps.js";
import { chosen } from "./view.js";

function tiles(evaluation, details) {
  return element(
    "div",
    "grid tiles",
    Object.entries(evaluation.metrics).map(([name, value]) => {
      const interval = details?.intervals[name];
      const range = interval && element("span", "", rangeOf(interval));
      const figure = having(element("b", "", number(value)), { title: String(value) });
      return element("div", "card tile", element("span", "", name), figure, range);
    }),
  );
}

function remarks(evaluation, details) {
  return [
    evaluation.more_metrics > 0 &&
      remark(
        "note",
        `${count(evaluation.more_metrics, "more metric")} did not fit here. \`aggregator run --json\` prints them all.`,
      ),
    ...(details?.health.findings ?? []).map((text) => remark("", text)),
    ...Object.entries(details?.notes ?? {}).map(([names, note]) =>
      remark("note", element("b", "", names), `: ${note}`),
    ),
  ];
}

export function summary(view, details, pair, against) {
  const { open, fallback } = view;
  if (!open)
    return section(
      "evaluation",
      "Not found",
      remark(
        "",
        `This link names ${chosen("key")}, which is not here. It may have been removed. `,
        button("link", () => view.show(fallback), `Open ${labelOf(fallback)}`),
      ),
    );
  const compare = pair.sides.includes(open)
    ? button("compare", () => pair.remove([open]), "Remove from comparison")
    : button("compare", () => pair.add(open), "Add to comparison");
  const title = [
    element("span", "", labelOf(open)),
    open.state === "complete" && pair.isPossible && compare,
  ];
  return section(
    "evaluation",
    title,
    stepPicker(view),
    details?.damage && having(remark("failed", details.damage), { role: "alert" }),
    open.state !== "complete" && element("div", "card", progressOf(open, Infinity, against)),
    tiles(open, details),
    remarks(open, details),
  );
}
