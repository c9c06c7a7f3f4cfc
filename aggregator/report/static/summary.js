// One evaluation's numbers, with what was said of them.

import { badge, element } from "./elements.js";
import { number, rangeOf } from "./format.js";

export function tiles(evaluation, details) {
  return element(
    "div",
    "grid tiles",
    Object.entries(evaluation.metrics).map(([name, value]) => {
      const interval = details?.intervals[name];
      const range = interval && element("span", "", rangeOf(interval));
      return element(
        "div",
        "card tile",
        element("span", "", name),
        element("b", "", number(value)),
        range,
      );
    }),
  );
}

export function remarks(evaluation, details) {
  const keysByNote = new Map();
  for (const [key, note] of Object.entries(details?.notes ?? {}))
    keysByNote.set(note, [...(keysByNote.get(note) ?? []), key]);
  return [
    evaluation.error &&
      element("p", `remark ${evaluation.state}`, badge(evaluation.state), " ", evaluation.error),
    ...(details?.health.findings ?? []).map((text) => element("p", "remark", text)),
    ...[...keysByNote].map(([note, keys]) => element("p", "soft", `${keys.join(", ")}: ${note}`)),
  ];
}
