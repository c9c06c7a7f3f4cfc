// The worst samples by the metric that is looked at. From aggregator/report/selection.py.

import { button, element, having, remark, section } from "./elements.js";
import { number } from "./format.js";
import { listing, WATCH_ADVICE } from "./listing.js";
import { choose, chosen } from "./view.js";

// The page knows the directions of only those metrics that it lists.
const isHigherBetter = (found, page) =>
  page.higherIsBetter(found.measure) ?? found.higher_is_better;

// `first` is the first page at `path`. The choice `name` opens the samples that have no value.
export function worstFirst(first, path, page, name) {
  const isValueless = first.valueless && chosen(name) !== null;
  const end = isHigherBetter(first, page) ? "lowest" : "highest";
  const pick = (found) =>
    isValueless ? found.valueless : found.other?.end === end ? found.other : found;
  const toggle =
    first.valueless &&
    button(
      "link valueless",
      () => choose({ [name]: isValueless ? null : "" }),
      isValueless
        ? `Back to those ranked by ${first.measure}`
        : `Show the ${number(first.valueless.total)} with no ${first.measure}`,
    );
  return [toggle, listing({ held: pick(first), path, pick, advice: WATCH_ADVICE })];
}

function direction(found, page, better) {
  const showOtherEnd = () => {
    page.flip(found.measure);
    if (page.higherIsBetter(found.measure) === better) page.flip(found.measure);
    document.getElementById("worst-flip")?.focus({ preventScroll: true }); // it has been redrawn
  };
  const flip = button("", showOtherEnd, `Show the ${better ? "highest" : "lowest"}`);
  having(flip, { id: "worst-flip" });
  const said =
    better === null
      ? `Nothing says whether a higher ${found.measure} is better.`
      : `A ${better ? "higher" : "lower"} ${found.measure} is taken as better.`;
  return element("p", "worst-direction", element("span", "", said), flip);
}

export function worst({ worst: pages }, page) {
  if (!pages[0]?.total) return null;
  const { metric, samplesPath } = page;
  const own = metric === null ? pages[0] : pages.find((one) => one.metrics.includes(metric));
  const path = samplesPath?.("");
  if (!own && path) return section("worst", "Worst samples", listing({ path }));
  const found = own ?? pages[0];
  const better = isHigherBetter(found, page);
  const why = own
    ? `A sample has no ${metric} of its own, so ${found.measure} stands in.`
    : `This file has no ranking by ${metric}. For that, name it with --metrics.`;
  return section(
    "worst",
    found.other && better === null ? "Highest samples" : "Worst samples",
    metric && found.measure && found.measure !== metric && remark("note", why),
    found.other && direction(found, page, better),
    worstFirst(found, path, page, "valueless"),
  );
}
