// What the reader has chosen. It lives in the URL's fragment, so sharing, reload and Back work.

const listeners = [];
const current = () => new URLSearchParams(location.hash.slice(1));

export const chosen = (name) => current().get(name);
export const chosenUnder = (prefix) => [...current()].filter(([name]) => name.startsWith(prefix));

// A null removes a choice. With `replace`, Back skips this change, as suits typing.
// Returns whether anything changed.
export function choose(changes, { replace = false } = {}) {
  const view = current();
  for (const [name, value] of Object.entries(changes)) {
    if (value === null) view.delete(name);
    else view.set(name, value);
  }
  if (String(view) === String(current())) return false;
  history[replace ? "replaceState" : "pushState"](null, "", `#${view}`);
  for (const listener of listeners) listener();
  return true;
}

export function onChoice(listener) {
  listeners.push(listener);
  addEventListener("hashchange", listener);
}

// Whether higher is better: what each metric declares, unless the reader has said otherwise.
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
