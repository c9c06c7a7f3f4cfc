// Strings only ever become text nodes here, so nothing that was logged is read as HTML.

export function element(name, className, ...children) {
  const node = document.createElement(name);
  if (className) node.className = className;
  node.append(...children.flat().filter((child) => child || child === 0));
  return node;
}

export function svg(name, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", name);
  node.append(...children.flat());
  return having(node, attributes);
}

// Wraps each item in an element.
export const each = (name, items) => items.map((one) => element(name, "", one));

// Sets attributes, and handlers such as `onclick`. False and null leave an attribute out.
export function having(node, attributes) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node[name] = value;
    else if (value !== false && value !== null) node.setAttribute(name, value);
  }
  return node;
}

export function button(className, onclick, ...children) {
  return having(element("button", className, ...children), { type: "button", onclick });
}

// `options` are pairs of a value and its text.
export function dropdown(label, options, current, onPick) {
  const option = ([value, text]) => new Option(text, value, value === current, value === current);
  const select = element("select", "", options.map(option));
  having(select, { "aria-label": label, onchange: (event) => onPick(event.target.value) });
  return element("label", "field", element("span", "", label), select);
}

export const remark = (kind, ...children) => element("p", `remark ${kind}`, ...children);

export const soft = (...children) => element("p", "soft", ...children);
export const tag = (text) => element("span", "tag", text);

// Shows a reply's error, or else `text`.
export const waiting = ({ error }, text) =>
  error ? remark("failed", error) : element("p", "awaited", text);

// `heads` are th elements, and `rows` are tr elements.
export function tableOf(className, heads, rows) {
  const head = heads && element("thead", "", element("tr", "", heads));
  return element("table", className, head, element("tbody", "", rows));
}

export function table(header, rows) {
  const lines = rows.map((cells) => element("tr", "", each("td", cells)));
  return element("div", "scroll", tableOf("", each("th", header), lines));
}

export function card(title, note, ...children) {
  return element("div", "card", title && element("h3", "", title), ...children, note && soft(note));
}

export function section(id, title, ...children) {
  return having(element("section", "", element("h2", "", title), ...children), { id });
}

// Scrolls to a section, unless it begins in the upper part of the window.
export function reveal(id) {
  const node = document.getElementById(id);
  const top = node?.getBoundingClientRect().top;
  if (top < 0 || top > 0.7 * innerHeight) node.scrollIntoView();
}

export const lettered = (letter, node) =>
  element("div", "compared", element("span", "side", letter), node);

export const badge = (state) => element("span", `state ${state}`, state);
