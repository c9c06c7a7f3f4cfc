// Draws what aggregator/report/samples/cards.py builds: one card for each sample.

import { button, element, having, lettered, soft } from "./elements.js";
import { number, numberAmong, shortNames } from "./format.js";
import { boxes } from "./samples/boxes.js";
import { enlarge } from "./samples/enlarge.js";
import { maps, rows, tags, words } from "./samples/views.js";

const ID_LETTERS = 40;
const FIELD_LETTERS = 600;
const VIEWS = { boxes, maps, rows, tags, words, undrawn: () => null };

// Each entry has one card, or A's and B's.
export function sampleCards({ measure, entries }) {
  const found = { measure, rows: entries.flatMap((one) => one.cards) };
  const isPaired = found.rows.length > entries.length;
  const draw = (at, isLarge) => {
    const open = () =>
      enlarge(found.rows.length, at, (other) => [draw(other, true), rules([found.rows[other]])]);
    const card = drawCard(found, found.rows[at], isLarge ? null : open);
    return isPaired ? lettered("AB"[at % 2], card) : card;
  };
  const pair = (_, at) => element("div", "pair", draw(2 * at), draw(2 * at + 1));
  const kinds = new Set(found.rows.flatMap((row) => row.views.map((view) => view.kind)));
  const cards = entries.map(isPaired ? pair : (_, at) => draw(at));
  const grid = element("div", isPaired ? "pairs" : "samples", cards);
  return element(
    "div",
    "",
    rules(found.rows),
    having(grid, { "data-kinds": [...kinds].join(" ") }),
  );
}

// How errors are marked is the same in every sample, so it is said once.
function rules(shown) {
  const said = new Set(shown.flatMap((row) => row.views.map((view) => view.rule)).filter(Boolean));
  return said.size ? element("p", "soft sample-rules", [...said].join(" ")) : null;
}

// Without `open`, this is the enlarged card.
function drawCard(found, row, open) {
  const format = numberAmong(found.rows.map((one) => one.value));
  const short = shortNames(
    found.rows.map((one) => one.id),
    ID_LETTERS,
  ).get(row.id);
  const images = row.fields.filter((field) => field.image).map(drawImage);
  const texts = row.fields.filter((field) => !field.image).flatMap((one) => drawText(one, open));
  const id = open
    ? having(button("sample-id", open, short), { title: row.id, "aria-haspopup": "dialog" })
    : element("b", "sample-id", row.id);
  const value =
    found.measure &&
    element("span", "sample-value", `${found.measure} `, element("b", "", format(row.value)));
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

function drawText({ name, text }, open) {
  const letters = [...text];
  const [half, more] = [FIELD_LETTERS / 2, letters.length - FIELD_LETTERS];
  const parts =
    open && more > half
      ? [
          letters.slice(0, half).join(""),
          button("link is-gap", open, `… ${number(more)} more characters …`),
          letters.slice(-half).join(""),
        ]
      : text;
  return [element("dt", "", name), having(element("dd", "", parts), { dir: "auto" })];
}
