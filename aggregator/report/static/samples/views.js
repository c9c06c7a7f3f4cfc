// Draws the views of a sample, other than boxes.

import { each, element, having, tableOf } from "../elements.js";

const MOST_OBLONG = 6;

// A frame of fixed proportions, in which drawings lie over the sample's image.
export function stage(view, title, ...layers) {
  const image = view.image && having(element("img", "photo"), { src: view.image, alt: "" });
  const frame = element("div", "stage", image, ...layers);
  frame.style.setProperty("--ratio", Math.min(MOST_OBLONG, Math.max(1 / MOST_OBLONG, view.ratio)));
  return element("figure", "", title && element("figcaption", "soft", title), frame);
}

// A target map, the predicted one and their difference, with a legend of classes.
export function maps(view) {
  const panels = view.panels.map(({ title, src }) =>
    stage(view, title, having(element("img", `map ${title}`), { src, alt: title })),
  );
  if (view.image) panels.push(stage(view, "image"));
  const legend = view.legend.map(({ name, colour, value }) => {
    const swatch = element("i", "swatch");
    swatch.style.background = colour;
    return element(
      "li",
      "",
      swatch,
      element("bdi", "", name),
      " ",
      element("span", "soft", `IoU ${value}`),
    );
  });
  return [
    element("div", `map-panels of-${panels.length}`, panels),
    legend.length > 0 && element("ul", "sample-legend", legend),
  ];
}

// Only longer cells may wrap, since a number over two lines reads as two.
const SHORT = 11;

const cell = (text) => element("td", text.length > SHORT && "long", text);

// A short table of classes, values or documents, with a mark on some rows.
export function rows({ header, rows: listed }) {
  const line = ({ gap, cells, mark, share }) => {
    if (gap)
      return element("tr", "", having(element("td", "is-gap", gap), { colspan: header.length }));
    const row = element("tr", mark && `marked is-${mark}`, cells.map(cell));
    if (share) row.style.setProperty("--share", `${100 * share}%`);
    return row;
  };
  return (
    listed.length > 0 && tableOf("sample-rows", header && each("th", header), listed.map(line))
  );
}

function tagItem({ gap, at, word, target, pred }) {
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

// A sequence of tags or tokens, each under its word, with those that differ marked.
export const tags = ({ items }) => element("ol", "tag-list", items.map(tagItem));

function markedText([text, mark]) {
  if (!mark) return [text];
  const marked = text.trimEnd();
  return [
    element(mark === "gap" ? "span" : "mark", `is-${mark}`, marked),
    text.slice(marked.length),
  ];
}

// A predicted text and its targets, with the words that differ marked.
export function words({ lines }, isLarge) {
  return lines.flatMap(({ name, parts, whole }) => {
    const shown = ((isLarge && whole) || parts).flatMap(markedText);
    const text = element("p", "words", shown.length ? shown : element("i", "is-gap", "empty"));
    return [element("div", "soft", name), having(text, { dir: "auto" })];
  });
}
