// Two evaluations compared, from aggregator/report/comparison.py.

import { card, dropdown, each, element, having, lettered, section, tag } from "./elements.js";
import { extentOf, figures, folded, intervalLine, sideOf, toneOf } from "./figures.js";
import { flipCounts, flips } from "./flips.js";
import { labelOf, number, numberAmong, rangeOf, signed } from "./format.js";
import { listing } from "./listing.js";
import { choose, chosen } from "./view.js";

const METRICS_SHOWN = 30;

function outcome(found, contest) {
  const side = (one) =>
    element("div", "", element("b", "", labelOf(one)), element("div", "soft", one.path));
  const [headline, ...rest] = (contest?.answer ?? found.answer).split(/(?<=: )/);
  const keys = found.contests.map(({ key }) => [key, key]);
  return card(
    "",
    "",
    element("p", "answer", element("b", "", headline), rest),
    element("div", "pair", lettered("A", side(found.a)), lettered("B", side(found.b))),
    keys.length > 1 &&
      dropdown("Compare by", keys, contest.key, (key) => choose({ "flips.metric": key })),
    contest && flipCounts(contest),
  );
}

function findings(found) {
  const tolerated = found.passed && found.verdict !== "identical";
  return card(
    "",
    "",
    element("p", "verdict", found.verdict, tolerated && ", within the tolerance"),
    element("ul", "findings", each("li", found.findings)),
  );
}

export function differenceRow({ key, a, b, difference, interval }, higherIsBetter) {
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

function changed({ changed_samples: held, different_predictions: count }) {
  const differ = `The predictions differ on ${number(count)} rows.`;
  if (!held.total)
    return count > 0 && card("Samples", `${differ} No sample's own measure changed.`);
  const note = `${differ} ${held.measure ? `These changed most in their own ${held.measure}. Of equal changes, the first are shown.` : "No measure ranks them, so these are the first."}`;
  const title = held.measure ? "Samples that changed most" : "Samples that changed";
  return having(card(title, "", listing({ held: { ...held, note } })), { id: "changed-samples" });
}

// `path` is the daemon's route for this comparison, if there is a daemon.
export function comparison(found, { higherIsBetter, path }) {
  const contest =
    found.contests.find((one) => one.key === chosen("flips.metric")) ?? found.contests[0];
  const flipped = flips(contest, found, path);
  return section(
    "comparison",
    "Comparison",
    outcome(found, contest),
    flipped?.slices,
    differences(found, higherIsBetter),
    classes(found),
    findings(found),
    flipped?.samples,
    // It may have samples that were not scored, or have a value on one side only.
    (!flipped || contest.undefined > 0 || contest.scored < contest.out_of) && changed(found),
  );
}
