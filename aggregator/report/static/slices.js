// One metric for each value of a column, worst first. From aggregator/report/slice_data.py.

import { button, card, each, element, having, section, soft, tag } from "./elements.js";
import { extentOf, figures, folded, intervalLine, sideOf, toneOf } from "./figures.js";
import { number, own, rangeOf, someOf } from "./format.js";
import { choose, chosen } from "./view.js";

const SHOWN = 50;
const SMALL = 30;
const OTHER_METRICS = 3;

export const sliceName = ({ value, text }) => (value === null ? "(none)" : text || "(empty)");

export const unslicedNote = (columns) =>
  columns.length > 0 &&
  soft(`There is no room for slices by ${someOf(columns, ", ", 20)}. Choose columns with --by.`);

function worstFirst(found, key, higherIsBetter) {
  const sign = higherIsBetter === false ? -1 : 1;
  const known = found.filter((one) => Number.isFinite(one.metrics[key]));
  known.sort((a, b) => sign * (a.metrics[key] - b.metrics[key]));
  return [...known, ...found.filter((one) => !Number.isFinite(one.metrics[key]))];
}

// Each note once, with the slices that have it.
function notes(found, key) {
  const namesByNote = new Map();
  for (const one of found) {
    const undrawn =
      own(one.intervals, key) === null && "Undefined on some resamples, so no interval.";
    for (const note of [own(one.notes, key), one.notes[`intervals:${key}`], undrawn].filter(
      Boolean,
    ))
      namesByNote.set(note, [...(namesByNote.get(note) ?? []), sliceName(one)]);
  }
  const line = ([note, names]) => [element("b", "", someOf(names, ", ", 8)), `: ${note}`];
  return folded([...namesByNote], 5, (some) => element("div", "notes", each("p", some.map(line))));
}

// Says why the overall value is no yardstick for these slices, if it is not.
function whyIncomparable({ slices: found, totals }, key, overall) {
  if (totals.includes(key)) return "A total depends on a slice's size";
  const values = found.map((one) => one.metrics[key]).filter(Number.isFinite);
  const [low, high] = extentOf(values);
  // A mean lies among its slices. A count does not, nor a macro average of slices that lack classes.
  const rounding = 1e-9 * Math.abs(overall);
  const isOutside = values.length > 1 && sideOf([low - rounding, high + rounding], overall) !== 0;
  return isOutside && "All lie on one side of the overall value, which is then no average of them";
}

function method({ slices: found, resamples, fewest_resampled: fewest }, key, incomparable) {
  const isBelow = (size) => found.some((one) => one.samples < size);
  const sentences = found.some((one) => Object.hasOwn(one.intervals, key))
    ? [
        `Intervals are from ${number(resamples)} resamples, or are Wilson's for right-or-wrong scores.`,
        incomparable
          ? `${incomparable}, so no slice is called better or worse.`
          : "A slice is called better or worse where its interval excludes the overall value, as about 1 in 20 does by chance.",
        isBelow(fewest) && `Those with under ${fewest} samples have none.`,
      ]
    : [
        fewest > 0 &&
          "There are no intervals. To compute them, pass --ci, and --by with this column.",
      ];
  const small =
    isBelow(SMALL) &&
    `A small slice has under ${SMALL} samples, and is never called better or worse.`;
  return [...sentences, small].filter(Boolean).join(" ");
}

function slicing(given, key, keys, page) {
  const [overall, higherIsBetter] = [page.evaluation.metrics[key], page.higherIsBetter(key)];
  const found = worstFirst(given.slices, key, higherIsBetter);
  const others = keys.filter((other) => other !== key).slice(0, OTHER_METRICS);
  const drawn = found.flatMap((one) => [one.metrics[key], ...(own(one.intervals, key) ?? [])]);
  const incomparable = whyIncomparable(given, key, overall);
  const reference = given.totals.includes(key) ? null : overall;
  const extent = extentOf([reference, ...drawn]);
  const scale = Math.max(...extent.map(Math.abs));
  const row = (one) => {
    const [value, interval, isSmall] = [
      one.metrics[key],
      own(one.intervals, key),
      one.samples < SMALL,
    ];
    // Equal samples give an interval of no width. Up to 3 in n others could still be off by
    // the metric's scale.
    const isFlat = interval && interval[0] === interval[1];
    const margin = (3 * scale) / one.samples;
    const likely = isFlat ? [value - margin, value + margin] : interval;
    const tone = isSmall || incomparable ? "" : toneOf(sideOf(likely, overall), higherIsBetter);
    return {
      tone,
      open:
        page.openSamples &&
        (() => page.openSamples({ by: given.column, value: one.text, metric: key })),
      cells: [
        [sliceName(one), isSmall && tag("small"), tone && tag(tone)],
        number(one.samples),
        element("b", "", number(value)),
        element("small", "", isFlat ? "no spread" : interval ? rangeOf(interval) : "none"),
        ...others.map((other) => number(one.metrics[other])),
        intervalLine({ value, interval, reference, extent, tone }),
      ],
    };
  };
  const line = `${reference === null ? "" : "dashed line: "}overall, ${number(overall)}`;
  const heads = [given.column, "samples", key, "95% interval", ...others, line];
  const list = (some) => figures(heads, some.map(row), others.length);
  return card(
    "",
    method(given, key, incomparable),
    ...folded(found, SHOWN, list),
    ...notes(found, key),
  );
}

function controls(key, keys, page) {
  const options = keys.map((one) => new Option(one, one, false, one === key));
  const picker = having(element("select", "", options), { id: "slice-metric" });
  picker.onchange = () => choose({ slice_metric: picker.value });
  const higherIsBetter = page.higherIsBetter(key);
  const order = higherIsBetter === null ? "Lowest first, by" : "Worst first, by";
  const direction = { true: "higher is better", false: "lower is better", null: "set a direction" };
  const flip = button("", () => page.flip(key), direction[higherIsBetter]);
  having(flip, { id: "slice-direction", title: "Change which way is better" });
  return element("div", "slice-controls", element("label", "", order, picker), flip);
}

export function slices({ slices: slicings, unsliced = [] }, page) {
  const all = slicings.flatMap((one) => one.slices);
  const isSliced = (key) => all.some((one) => Object.hasOwn(one.metrics, key));
  const keys = Object.keys(page.evaluation.metrics).filter(isSliced);
  if (!keys.length) return null;
  const hasValue = (key) => all.some((one) => Number.isFinite(one.metrics[key]));
  const key =
    [chosen("slice_metric"), page.metric].find((one) => keys.includes(one)) ??
    keys.find(hasValue) ??
    keys[0];
  const cards = slicings.map((one) => slicing(one, key, keys, page));
  return section("slices", "Slices", controls(key, keys, page), cards, unslicedNote(unsliced));
}
