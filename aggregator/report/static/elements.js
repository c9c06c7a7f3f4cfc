// Strings only ever become text nodes here, so nothing that was logged is read as HTML.

export function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children.flat().filter((child) => child || child === 0));
  return node;
}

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
