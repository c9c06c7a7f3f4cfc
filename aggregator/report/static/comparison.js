// Two evaluations compared, from aggregator/report/comparison.py.

import { card, each, element, having, section, tag } from "./elements.js";
import { extentOf, figures, folded, intervalLine, sideOf, toneOf } from "./figures.js";
import { labelOf, number, numberAmong, rangeOf, signed } from "./format.js";
import { sampleCard } from "./samples.js";

const METRICS_SHOWN = 30;

const lettered = (letter, node) =>
  element("div", "compared", element("span", "side", letter), node);
const pairOf = (a, b) => element("div", "pair", lettered("A", a), lettered("B", b));

function outcome(found) {
  const side = (one) =>
    element("div", "", element("b", "", labelOf(one)), element("div", "soft", one.path));
  const tolerated = found.passed && found.verdict !== "identical";
  return card(
    "",
    "",
    pairOf(side(found.a), side(found.b)),
    element("p", "", found.answer),
    element("p", "verdict", found.verdict, tolerated && ", within the tolerance"),
    element("ul", "findings", each("li", found.findings)),
  );
}

function differenceRow({ key, a, b, difference, interval }, higherIsBetter) {
  const side = sideOf(interval, 0);
  const tone = toneOf(side, higherIsBetter(key));
  const word = side !== 0 && tag(tone || (side > 0 ? "higher" : "lower"));
  const reach = Math.max(...[difference, ...(interval ?? [])].map(Math.abs));
  const extent = [-reach, reach];
  return {
    tone,
    cells: [
      [key, word],
      ...[a, b].map(numberAmong([a, b], 8)),
      element("b", "", difference === null ? "none" : signed(difference)),
      element("small", "", interval ? rangeOf(interval) : "none"),
      difference !== null &&
        intervalLine({ value: difference, interval, reference: 0, extent, tone }),
    ],
  };
}

function methodOf(found) {
  const { shared, resamples, by } = found;
  if (!shared) return "They share no samples, so there are no differences.";
  const scope = `A and B are each over their own samples, and B − A is over the ${number(shared)} shared rows.`;
  if (!(found.different_targets || found.different_predictions || found.different_spare))
    return `${scope} Those rows are the same on both sides, so nothing was resampled.`;
  return `${scope} Intervals are paired, from ${number(resamples)} resamples${by ? ` of ${by}` : ""}. A change is named only where its interval excludes 0. Each line has its own scale.`;
}

function differences(found, higherIsBetter) {
  const known = found.metrics.filter((one) => one.a !== null || one.b !== null);
  const absent = found.metrics.length - known.length;
  const list = (metrics) =>
    figures(
      ["metric", "A", "B", "B − A", "95% interval", "0"],
      metrics.map((one) => differenceRow(one, higherIsBetter)),
    );
  const node = card(
    "Metrics",
    methodOf(found) + (absent ? ` Null on both sides, and left out: ${number(absent)}.` : ""),
    ...folded(known, METRICS_SHOWN, list),
  );
  return found.metrics.length > 0 && having(node, { id: "differences" });
}

function classes({ changed_classes: changed }) {
  const reach = extentOf(changed.map(({ a, b }) => Math.abs(b - a)))[1];
  const measures = [...new Set(changed.map((one) => one.measure))];
  const rows = changed.map(({ class: name, measure, a, b }) => ({
    cells: [
      [name, measures.length > 1 && element("small", "", measure)],
      ...[a, b].map(numberAmong([a, b], 8)),
      element("b", "", signed(b - a)),
      intervalLine({ value: b - a, reference: 0, extent: [-reach, reach], tone: "" }),
    ],
  }));
  const node = card(
    "Classes that changed most",
    `By ${measures.join(", ")}. These have no intervals, and a rare class varies most by chance.`,
    figures(["class", "A", "B", "B − A", "0"], rows),
  );
  return rows.length > 0 && having(node, { id: "changed-classes" });
}

function samples({ a: { changed: a }, b: { changed: b }, different_predictions: count }) {
  const differ = `The predictions differ on ${number(count)} rows.`;
  if (!a) return count > 0 && card("Samples", `${differ} No sample's own measure changed.`);
  const node = card(
    a.measure ? "Samples that changed most" : "Samples that changed",
    `${differ} ${a.measure ? `These changed most in their own ${a.measure}. Of equal changes, the first are shown.` : "No measure ranks them, so these are the first."}`,
    ...a.rows.map((_, at) => pairOf(sampleCard(a, a.rows[at]), sampleCard(b, b.rows[at]))),
  );
  return having(node, { id: "changed-samples" });
}

export function comparison(found, { higherIsBetter }) {
  return section(
    "comparison",
    "Comparison",
    outcome(found),
    differences(found, higherIsBetter),
    classes(found),
    samples(found),
  );
}
