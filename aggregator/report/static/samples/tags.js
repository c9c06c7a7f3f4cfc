// A sequence of tags or tokens, each under its word, with those that differ marked.

import { element, having } from "../elements.js";

function item({ gap, at, word, target, pred }) {
  if (gap) return element("li", "is-gap", gap);
  const pair =
    pred === null
      ? [element("span", "soft", target)]
      : [element("mark", "is-missed", target), element("mark", "is-false", pred)];
  const node = element(
    "li",
    pred === null ? "" : "differs",
    word && element("span", "", word),
    pair,
  );
  return having(node, { title: `position ${at}` });
}

export const tags = ({ items }) => element("ol", "tag-list", items.map(item));
