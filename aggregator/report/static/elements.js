// Strings only ever become text nodes here, so nothing that was logged is read as HTML.

export function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children.flat().filter((child) => child || child === 0));
  return node;
}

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
  const select = element(
    "select",
    "",
    options.map(([value, text]) => new Option(text, value, value === current, value === current)),
  );
  having(select, { "aria-label": label, onchange: (event) => onPick(event.target.value) });
  return element("label", "field", element("span", "", label), select);
}

export const remark = (kind, ...children) => element("p", `remark ${kind}`, ...children);

export function table(header, rows) {
  const line = (tag, cells) =>
    element(
      "tr",
      "",
      cells.map((cell) => element(tag, "", cell)),
    );
  const body = element(
    "tbody",
    "",
    rows.map((cells) => line("td", cells)),
  );
  return element(
    "div",
    "scroll",
    element("table", "", element("thead", "", line("th", header)), body),
  );
}

export function card(title, note, ...children) {
  return element(
    "div",
    "card",
    title && element("h3", "", title),
    ...children,
    note && element("p", "soft", note),
  );
}

export function section(id, title, ...children) {
  const node = element("section", "", element("h2", "", title), ...children);
  node.id = id;
  return node;
}

export function badge(state) {
  return element("span", `state ${state}`, state);
}
