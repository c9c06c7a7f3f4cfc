// The samples that B fixed and broke by one metric: counted, by slice, and side by side.

import { button, card, element, having, soft, table } from "./elements.js";
import { folded } from "./figures.js";
import { number, rangeOf, signed } from "./format.js";
import { listing, WATCH_ADVICE } from "./listing.js";
import { sliceName, unslicedNote } from "./slices.js";
import { choose, chosen } from "./view.js";

const KINDS = ["fixed", "broken"];
const SLICES_SHOWN = 10;

function open(kind, by = null, value = null) {
  choose({ "flips.kind": kind, "flips.by": by, "flips.value": value });
  document.getElementById("flips").scrollIntoView();
}

function slicing({ column, slices }) {
  const net = (one) => one.fixed - one.broken;
  const sorted = slices.toSorted((a, b) => net(a) - net(b));
  const isResampled = slices.some((one) => "interval" in one);
  const opener = (one, kind) =>
    one[kind] ? button(`link ${kind}`, () => open(kind, column, one.text), number(one[kind])) : "0";
  const resampled = ({ difference, interval, better }) => [
    difference === null ? "none" : signed(difference),
    interval && ` (${rangeOf(interval)})`,
    better && element("b", "", `, ${better.toUpperCase()} is better`),
  ];
  const row = (one) => [
    sliceName(one),
    number(one.samples),
    ...KINDS.map((kind) => opener(one, kind)),
    ...(isResampled ? [resampled(one)] : []),
  ];
  const heads = [column, "samples", ...KINDS, ...(isResampled ? ["B − A (95% interval)"] : [])];
  return card(
    `By ${column}, largest net loss first`,
    "",
    ...folded(sorted, SLICES_SHOWN, (some) => table(heads, some.map(row))),
  );
}

export function flipCounts(contest) {
  const { key, measure, scored, out_of: outOf, undefined: oneSided } = contest;
  if (!measure)
    return soft(
      `No sample is called fixed or broken by ${key}, since that needs a direction and a value for each sample.`,
    );
  const tile = (kind) =>
    button(`count ${kind}`, () => open(kind), element("b", "", number(contest[kind])), ` ${kind}`);
  return [
    element("div", "flip-counts", KINDS.map(tile)),
    soft(
      measure !== key && `A sample has no ${key} of its own, so ${measure} stands in. `,
      `A sample is fixed if its own ${measure} is better in B, and broken if it is worse.`,
      scored < outOf && ` Only a random ${number(scored)} of ${number(outOf)} were scored.`,
      oneSided > 0 && ` Not counted, with a value on one side only: ${number(oneSided)}.`,
    ),
  ];
}

// `path` asks the daemon for pages. A file has `found.held` instead.
export function flips(contest, found, path) {
  if (!contest?.measure || contest.fixed + contest.broken === 0) return null;
  const at = contest.slicings.findIndex((one) => one.column === chosen("flips.by"));
  const slice = contest.slicings[at]?.slices.find((one) => one.text === chosen("flips.value"));
  const [among, by] = [slice ?? contest, slice && chosen("flips.by")];
  const kind = KINDS.find((one) => one === chosen("flips.kind")) ?? KINDS[among.broken ? 1 : 0];
  const query = new URLSearchParams({
    metric: contest.key,
    kind,
    ...(slice && { by, value: slice.text }),
  });
  const entries = found.held
    ?.find((one) => one.metric === contest.key && one.kind === kind)
    .entries.filter((one) => !slice || one.slices[at] === slice.text);
  const tab = (one) =>
    having(
      button("", () => choose({ "flips.kind": one }), `${number(among[one])} ${one}`),
      { "aria-pressed": String(one === kind) },
    );
  const samples = card(
    [
      `Samples that B ${kind === "fixed" ? "fixed" : "broke"}, by most change in ${contest.measure}`,
      slice && element("span", "", `, with ${by} = `, element("bdi", "", sliceName(slice))),
    ],
    "",
    element(
      "div",
      "pager",
      KINDS.map(tab),
      slice && button("link", () => open(kind), "Show all slices"),
    ),
    listing({
      held: entries && { measure: contest.measure, total: among[kind], entries },
      path: path && `${path}&${query}`,
      advice: WATCH_ADVICE,
    }),
  );
  return {
    slices: [
      ...contest.slicings.map((one) => having(slicing(one), { "data-by": one.column })),
      ...found.not_sliced.map((why) => soft(why)),
      unslicedNote(found.unsliced),
    ],
    samples: having(samples, { id: "flips" }),
  };
}
