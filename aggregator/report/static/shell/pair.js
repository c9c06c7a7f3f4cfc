// The two evaluations chosen for a comparison.

import { button, card, element, remark, section, table } from "../elements.js";
import { labelOf, numberAmong, own, signed } from "../format.js";
import { differencesOf, methodOf } from "../runs/recipes.js";
import { choose, chosen } from "../view.js";

export function readPair(catalogue) {
  const links = [chosen("a"), chosen("b")].filter((link) => link !== null);
  const sides = links.map((link) => catalogue.find(link));
  const set = ([a = null, b = null]) => choose({ a, b });
  return {
    links,
    sides,
    isPossible: catalogue.all.length > 1,
    isReady: sides.length === 2 && sides.every((one) => one?.state === "complete"),
    set,
    remove: (some) => set(links.filter((_, at) => !some.includes(sides[at]))),
    add(one) {
      set([...links.slice(0, 1), catalogue.linkTo(one)]);
      if (links.length > 0) document.getElementById("pair").scrollIntoView();
    },
  };
}

export function pairChooser({ links, sides, set }, show) {
  if (links.length === 0) return null;
  const side = (one, at) => {
    const letter = element("b", "letter", "AB"[at]);
    if (!one) return remark("", letter, `This link names ${links[at]}, which is not here.`);
    const lacks = one.state !== "complete" && ` is ${one.state}, so it cannot be compared.`;
    return element(
      "p",
      "",
      letter,
      button("link", () => show(one), labelOf(one)),
      lacks,
    );
  };
  const hint = "Tick another run, or open another step and add it.";
  return section(
    "pair",
    [
      element("span", "", "Comparison"),
      links.length === 2 && button("swap", () => set(links.toReversed()), "Swap"),
      button("clear", () => set([]), "Clear"),
    ],
    card(
      "",
      "",
      sides.map(side),
      links.length === 1 && element("p", "", element("b", "letter", "B"), hint),
    ),
  );
}

// A report cannot pair the samples, so it has the metrics and the command that can.
export function metricsSideBySide([a, b], flags) {
  const rows = Object.keys({ ...a.metrics, ...b.metrics }).map((key) => {
    const values = [own(a.metrics, key), own(b.metrics, key)];
    const format = numberAmong(values, 8);
    const methods = [methodOf(a, key), methodOf(b, key)];
    const hasBoth = values.every(Number.isFinite);
    const change = hasBoth && methods[0] === methods[1] ? values[1] - values[0] : null;
    const [inA, inB] = differencesOf(methods);
    return [
      element("span", "name", key),
      ...values.map((value) => (value === undefined ? "–" : format(value))),
      change === null
        ? hasBoth && element("span", "why", `Different recipes: A has ${inA}, and B has ${inB}.`)
        : signed(change),
    ];
  });
  const results = a.quoted.results ? ` --results ${a.quoted.results} ${b.quoted.results}` : "";
  return element(
    "div",
    "card sides",
    table(["metric", "A", "B", "B − A"], rows),
    element(
      "p",
      "",
      "These differences have no intervals, and may be chance. To learn which side is better, and which samples it fixed and broke, run:",
    ),
    element(
      "pre",
      "command",
      `aggregator compare ${a.quoted.path} ${b.quoted.path}${results}${flags && ` ${flags}`} -o comparison.html`,
    ),
  );
}
