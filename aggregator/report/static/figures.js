// A table whose rows have a name, some figures and a drawn line. Every figure fits a phone.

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
