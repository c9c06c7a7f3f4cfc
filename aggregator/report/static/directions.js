// Whether higher is better: what each metric declares, unless the reader has said otherwise.

import { choose, chosen } from "./view.js";

// `declared` maps each metric's key to true, false or null.
export function directionsOf(declared = {}) {
  const own = (metric) => (Object.hasOwn(declared, metric) ? declared[metric] : null);
  const higherIsBetter = (metric) => {
    const said = chosen(`better.${metric}`);
    return said === null ? own(metric) : said === "higher";
  };
  const prefer = (metric, higher) => {
    const said = higher ? "higher" : "lower";
    choose({ [`better.${metric}`]: higher === own(metric) ? null : said });
  };
  return { higherIsBetter, prefer, flip: (metric) => prefer(metric, !higherIsBetter(metric)) };
}
