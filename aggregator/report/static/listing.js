// Pages through a list of samples, from aggregator/report/listing.py.

import { button, element, having, remark, waiting } from "./elements.js";
import { number } from "./format.js";
import { sampleCards } from "./samples.js";
import { replyCache } from "./shell/server.js";
import { Slot } from "./shell/slots.js";

const PAGE = 20;

// `held` has the list's first entries, if any are at hand, and `path` asks the daemon for the
// rest. With no `path`, `advice` says how to see them. `pick` finds the list in a reply.
export function listing({ held, path, advice, pick = (found) => found }) {
  const slot = new Slot();
  const ask = replyCache(() => slot.node.isConnected && draw());
  let start = 0;

  function read() {
    if (held && (!path || start === 0))
      return { found: { ...held, entries: held.entries.slice(start, start + PAGE) } };
    const reply = ask(`${path}&start=${start}`);
    return reply.found ? { found: pick(reply.found) } : reply;
  }

  function turn(to) {
    start = to;
    draw();
    if (slot.node.getBoundingClientRect().top < 0) slot.node.scrollIntoView();
  }

  function pager({ total, entries }, reach) {
    const last = Math.floor((reach - 1) / PAGE) * PAGE;
    const step = (text, to) =>
      having(
        button("", () => turn(to), text),
        { disabled: to === start || to < 0 || to > last },
      );
    const place = `${number(start + 1)} to ${number(start + entries.length)} of ${number(total)}`;
    const steps = [
      step("First", 0),
      step("Previous", start - PAGE),
      step("Next", start + PAGE),
      step("Last", last),
    ];
    return element("div", "pager", element("span", "soft", place), reach > PAGE && steps);
  }

  function page(found) {
    const reach = path ? found.total : held.entries.length;
    const absent = found.total - reach;
    return [
      found.note && element("p", "", found.note),
      absent > 0 &&
        remark(
          "note",
          `This file leaves out ${number(absent)} of the ${number(found.total)}. `,
          advice,
        ),
      reach > 0 && [pager(found, reach), sampleCards(found)],
      reach > PAGE && pager(found, reach),
    ];
  }

  let shown = null;
  function draw() {
    const reply = read();
    // The page before stays until the next has come, so that the buttons keep the focus.
    slot.node.ariaBusy = String(!reply.found && !reply.error);
    if (shown && slot.node.ariaBusy === "true") return;
    shown = reply.found;
    slot.replace([start, Boolean(shown), reply.error], () =>
      shown ? page(shown) : [waiting(reply, "Reading the samples…")],
    );
  }
  draw();
  slot.node.className = "listing";
  return slot.node;
}

export const WATCH_ADVICE =
  "To page through them all, run `aggregator watch DIR --port 8000` with the same options, and open its page.";
