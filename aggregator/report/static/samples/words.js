// A predicted text and its targets, with the words that differ marked.

import { element, having } from "../elements.js";

function part([text, mark]) {
  if (!mark) return [text];
  const marked = text.trimEnd();
  return [
    element(mark === "gap" ? "span" : "mark", `is-${mark}`, marked),
    text.slice(marked.length),
  ];
}

export function words({ lines }) {
  return lines.flatMap(({ name, parts }) => [
    element("div", "soft", name),
    having(
      element("p", "words", parts.length ? parts.flatMap(part) : element("i", "is-gap", "empty")),
      { dir: "auto" },
    ),
  ]);
}
