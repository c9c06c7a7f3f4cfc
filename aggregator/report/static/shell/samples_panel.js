// The samples of a confusion cell or a slice, in a panel over the page.

import { button, element, having, waiting } from "../elements.js";
import { choose, chosen, chosenUnder } from "../view.js";
import { worstFirst } from "../worst.js";
import { Slot } from "./slots.js";

const [title, body] = [element("span"), new Slot()];
const close = () => choose({ samples: null, samples_valueless: null });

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

// `reply` is the first page at `path`, or null when no samples are chosen.
export function showSamples(path, version, reply, directions) {
  if (!reply) return samplesPanel.close();
  const { found, error } = reply;
  if (!samplesPanel.open) samplesPanel.showModal();
  title.textContent = found?.title ?? "Samples";
  const choices = [chosenUnder("better."), chosen("samples_valueless")];
  body.replace([path, version, choices, Boolean(found), error], () =>
    found
      ? worstFirst(found, path, directions, "samples_valueless")
      : [waiting(reply, "Reading the samples…")],
  );
}
