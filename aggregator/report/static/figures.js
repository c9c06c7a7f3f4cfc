// A table whose rows have a name, some figures, and a value with its interval drawn on a line.

import { element } from "./elements.js";
import { number } from "./format.js";

// A row is `{cells, tone, open}`. A phone leaves out the last `optional` figures.
export function figures(heads, rows, optional = 0) {
  const isOptional = (at) => at < heads.length - 1 && at >= heads.length - 1 - optional;
  const line = (role, { cells, tone, open }) => {
    const [name, ...others] = cells;
    // The button is for the keyboard. Its click reaches the row.
    const contents = [open ? element("button", "link", name) : name, ...others];
    const nodes = contents.map((cell, at) =>
      Object.assign(element("div", isOptional(at) && "optional", cell), { role }),
    );
    const node = Object.assign(element("div", tone, nodes), { role: "row", onclick: open });
    node.classList.toggle("opens", Boolean(open));
    return node;
  };
  const node = element(
    "div",
    "figures",
    line("columnheader", { cells: heads, tone: "heads" }),
    rows.map((row) => line("cell", row)),
  );
  node.style.setProperty("--figures", heads.length - 2);
  node.style.setProperty("--narrow", heads.length - 2 - optional);
  return Object.assign(node, { role: "table" });
}

// Builds the first `shown` items, and the others once the reader asks for them.
export function folded(items, shown, build) {
  const rest = items.slice(shown);
  const more = element("details", "", element("summary", "", `${number(rest.length)} more`));
  more.addEventListener("toggle", () => more.append(build(rest)), { once: true });
  return [build(items.slice(0, shown)), rest.length > 0 && more];
}

// The ends of a line that holds all these values. Null ones are passed over.
export function extentOf(values) {
  const known = values.filter(Number.isFinite);
  return [Math.min(...known), Math.max(...known)];
}

// `reference` is marked by a rule from top to bottom. `tone` is "better", "worse" or "".
export function intervalLine({ value, interval, reference, extent: [low, high], tone }) {
  const percent = (at) => (high > low ? (100 * (at - low)) / (high - low) : 50);
  const mark = (className, from, to = from) => {
    const node = element("i", className);
    node.style.left = `${percent(from)}%`;
    if (to > from) node.style.width = `${percent(to) - percent(from)}%`;
    return node;
  };
  const line = element(
    "div",
    `interval-line ${tone}`,
    Number.isFinite(reference) && mark("reference", reference),
    interval && mark("span", ...interval),
    Number.isFinite(value) && mark("point", value),
  );
  line.ariaHidden = "true"; // the numbers stand beside it
  return line;
}

// 1 if the whole interval is above `reference`, -1 if it is below, and otherwise 0.
export function sideOf(interval, reference) {
  if (!interval || !Number.isFinite(reference)) return 0;
  return Number(interval[0] > reference) - Number(interval[1] < reference);
}

export function toneOf(side, higherIsBetter) {
  if (!side || typeof higherIsBetter !== "boolean") return "";
  return side > 0 === higherIsBetter ? "better" : "worse";
}
