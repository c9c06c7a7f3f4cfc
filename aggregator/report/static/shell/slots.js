// The parts of the page. Each is redrawn only when its inputs change, and keeps focus and scroll.

import { element } from "../elements.js";

const HANDLERS = ["onclick", "onchange", "oninput", "onpointermove", "onpointerleave"];
const FOCUSABLE = "a, button, input, select, summary, [tabindex]";

export class Slot {
  node = element("div");
  #inputs = null;

  // Changes the nodes that are there into what `build` gives. A `data-key` identifies a node.
  // Nodes outlive the call, so a handler must take its node from the event.
  patch(inputs, build) {
    if (!this.#differs(inputs)) return;
    const focused = document.activeElement;
    patchChildren(this.node, element("div", "", build().flat()));
    if (focused !== document.activeElement) focused.focus({ preventScroll: true });
  }

  // Puts new nodes in place of the old, as charts and parts with state of their own need.
  // While `loading`, the slot keeps its height, so that the page does not jump.
  replace(inputs, build, loading = false) {
    if (!this.#differs([inputs, loading])) return;
    const all = (selector) => [...this.node.querySelectorAll(selector)];
    const focused = all(FOCUSABLE).indexOf(document.activeElement);
    const scrolled = all(".scroll").map((box) => [box.scrollLeft, box.scrollTop]);
    this.node.style.minHeight = loading ? `${this.node.offsetHeight}px` : "";
    this.node.replaceChildren(...build().flat().filter(Boolean));
    for (const [at, box] of all(".scroll").entries())
      if (scrolled[at]?.some(Boolean)) box.scrollTo(...scrolled[at]);
    all(FOCUSABLE)[focused]?.focus({ preventScroll: true });
  }

  #differs(inputs) {
    const before = this.#inputs;
    this.#inputs = JSON.stringify(inputs);
    return before !== this.#inputs;
  }
}

const kindOf = (node) => `${node.nodeName} ${node.dataset?.key ?? node.id} ${node.classList?.[0]}`;

function patchChildren(old, fresh) {
  const spare = Map.groupBy(old.childNodes, kindOf);
  const wanted = [...fresh.childNodes].map((node) => {
    const kept = spare.get(kindOf(node))?.shift();
    return kept ? patchNode(kept, node) : node;
  });
  for (const node of [...spare.values()].flat()) node.remove();
  let next = old.firstChild;
  for (const node of wanted) {
    if (node === next) next = next.nextSibling;
    else old.insertBefore(node, next);
  }
}

function patchNode(old, fresh) {
  if (old.nodeType === Node.TEXT_NODE) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return old;
  }
  const { value } = fresh;
  // Only a new value is set, since the reader may be dragging a slider.
  const setsValue = old.matches("select") || old.defaultValue !== fresh.defaultValue;
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const text = fresh.getAttribute(name);
    if (text === null) old.removeAttribute(name);
    else if (text !== old.getAttribute(name)) old.setAttribute(name, text);
  }
  for (const name of HANDLERS) if (old[name] !== fresh[name]) old[name] = fresh[name];
  patchChildren(old, fresh);
  if (setsValue && old.value !== value) old.value = value;
  if (old.type === "checkbox") old.checked = fresh.checked;
  return old;
}
