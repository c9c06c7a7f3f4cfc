// One sample in a dialog. It lies outside the page's sections, so an update leaves it open.

import { button, element, having } from "../elements.js";
import { chosen, onChoice } from "../view.js";

const evaluations = () => JSON.stringify(["key", "a", "b"].map(chosen));
let opened = null;

onChoice(() => {
  if (opened && opened.evaluations !== evaluations()) opened.dialog.close();
});

// `draw(at)` gives the nodes for one of `count` samples.
export function enlarge(count, first, draw) {
  const [body, place] = [element("div"), element("span", "soft")];
  let at = first;
  const move = (by) => {
    at = (at + by + count) % count;
    place.textContent = `${at + 1} of ${count}`;
    body.replaceChildren(element("div", "", draw(at)));
  };
  const steps =
    count > 1 ? [button("", () => move(-1), "Previous"), button("", () => move(1), "Next")] : [];
  const close = having(
    button("", () => dialog.close(), "Close"),
    { autofocus: "" },
  );
  const bar = element("div", "enlarged-bar", place, steps, close);
  const dialog = having(element("dialog", "enlarged", element("div", "", bar, body)), {
    "aria-label": "Sample",
    onclose: () => dialog.remove(),
    onclick: (event) => {
      if (event.target === dialog) dialog.close(); // the backdrop
    },
    onkeydown: (event) => {
      event.stopPropagation(); // or Escape would also close what lies beneath
      const by = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
      if (!by || event.altKey || event.metaKey) return;
      close.focus(); // what had the focus may be about to go
      move(by);
    },
  });
  move(0);
  document.body.append(dialog);
  dialog.showModal();
  opened = { dialog, evaluations: evaluations() };
}
