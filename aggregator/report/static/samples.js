// Draws what aggregator/report/samples/cards.py builds: one card for each sample.

import { button, element, having, soft } from "./elements.js";
import { numberAmong, shortNames } from "./format.js";
import { boxes } from "./samples/boxes.js";
import { enlarge } from "./samples/enlarge.js";
import { maps, rows, tags, words } from "./samples/views.js";

const ID_LETTERS = 40;
const VIEWS = { boxes, maps, rows, tags, words, undrawn: () => null };

export function sampleCards(found) {
  const kinds = new Set(found.rows.flatMap((row) => row.views.map((view) => view.kind)));
  const cards = found.rows.map((row) => sampleCard(found, row));
  const grid = having(element("div", "samples", cards), { "data-kinds": [...kinds].join(" ") });
  return element("div", "", rules(found.rows), grid);
}

export function sampleCard(found, row) {
  const open = () =>
    enlarge(found.rows.length, found.rows.indexOf(row), (at) => [
      drawCard(found, found.rows[at], null),
      rules([found.rows[at]]),
    ]);
  return drawCard(found, row, open);
}

// How errors are marked is the same in every sample, so it is said once.
function rules(shown) {
  const said = new Set(shown.flatMap((row) => row.views.map((view) => view.rule)).filter(Boolean));
  return said.size ? element("p", "soft sample-rules", [...said].join(" ")) : null;
}

// Without `open`, this is the enlarged card.
function drawCard(found, row, open) {
  const number = numberAmong(found.rows.map((one) => one.value));
  const short = shortNames(
    found.rows.map((one) => one.id),
    ID_LETTERS,
  ).get(row.id);
  const images = row.fields.filter((field) => field.image).map(drawImage);
  const texts = row.fields.filter((field) => !field.image).flatMap(drawText);
  const id = open
    ? having(button("sample-id", open, short), { title: row.id, "aria-haspopup": "dialog" })
    : element("b", "sample-id", row.id);
  const value =
    found.measure &&
    element("span", "sample-value", `${found.measure} `, element("b", "", number(row.value)));
  const draws = row.draws > 1 ? `. This is one of its ${row.draws} draws.` : "";
  const card = element(
    "article",
    "sample",
    element("div", "sample-head", id, value),
    images.length > 0 && element("div", "sample-images", images),
    row.views.map((view) => drawView(view, !open)),
    texts.length > 0 && element("dl", "sample-fields", texts),
    element("p", "soft sample-rank", `Logged by rank ${row.rank}${draws}`),
  );
  for (const picture of card.querySelectorAll(".stage, .thumbnail")) picture.onclick = open;
  return card;
}

function drawView(view, isLarge) {
  let drawn;
  try {
    drawn = VIEWS[view.kind](view, isLarge);
  } catch (error) {
    drawn = soft(`This view could not be drawn: ${error.message}`);
  }
  const head = view.head && element("h4", "", view.head);
  const note = view.note && soft(view.note);
  return element("div", `sample-view view-${view.kind}`, head, drawn, note);
}

function drawImage({ name, image }) {
  const picture = having(element("img", "thumbnail"), { src: image, alt: name });
  return element("figure", "", picture, element("figcaption", "soft", name));
}

const drawText = ({ name, text }) => [element("dt", "", name), element("dd", "", text)];
