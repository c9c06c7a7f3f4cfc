"use strict";
// Strings only ever become text nodes here, so nothing that was logged is read as HTML.

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children.flat().filter((child) => child || child === 0));
  return node;
}

function number(value) {
  if (value === null || value === undefined) return "null";
  if (Number.isInteger(value)) return value.toLocaleString("en-US");
  return Math.abs(value) >= 1000 ? Math.round(value).toLocaleString("en-US") : value.toPrecision(4);
}

function table(header, rows) {
  const line = (tag, cells) => element("tr", "", cells.map((cell) => element(tag, "", cell)));
  const body = element("tbody", "", rows.map((cells) => line("td", cells)));
  return element("div", "scroll", element("table", "", element("thead", "", line("th", header)), body));
}

function card(title, note, ...children) {
  return element("div", "card", title && element("h3", "", title), ...children, note && element("p", "soft", note));
}

function section(id, title, ...children) {
  const node = element("section", "", element("h2", "", title), ...children);
  node.id = id;
  return node;
}

function badge(state) {
  return element("span", `state ${state}`, state);
}
