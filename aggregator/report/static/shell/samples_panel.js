// The samples of a confusion cell or a slice, in a panel over the page.

import { button, element, having, waiting } from "../elements.js";
import { sampleCards } from "../samples.js";
import { choose } from "../view.js";
import { worstEnd } from "../worst.js";
import { Slot } from "./slots.js";

const [title, body] = [element("span"), new Slot()];
const close = () => choose({ samples: null });

export const samplesPanel = having(
  element(
    "dialog",
    "",
    element("div", "", element("h2", "", title, button("", close, "Close")), body.node),
  ),
  {
    id: "samples-panel",
    "aria-label": "Samples",
    oncancel: (event) => event.target === samplesPanel && close(),
    onclick: (event) => event.target === samplesPanel && close(),
  },
);

export const openSamples = (query) => choose({ samples: String(new URLSearchParams(query)) });

// `reply` is null when no samples are chosen.
export function showSamples(inputs, reply, directions) {
  if (!reply) return samplesPanel.close();
  const { found, error } = reply;
  if (!samplesPanel.open) samplesPanel.showModal();
  title.textContent = found?.title ?? "Samples";
  const shown = found && worstEnd(found, directions);
  body.replace([inputs, Boolean(found), shown?.end, error], () => {
    if (shown) return [shown.note && element("p", "", shown.note), sampleCards(shown)];
    return [waiting(reply, "Reading the samples…")];
  });
}
