// Boxes and masks, coloured by what the metric made of them. Points are in thousandths.

import { button, element, having, soft, svg } from "../elements.js";
import { stage } from "./views.js";

const MOST_LISTED = 6;
// Past this many, false detections are faint: those with the lowest scores cost the least.
const MOST_BOLD = 10;

const textOf = ({ name, score }) => (score === null ? name : `${name} ${score}`);

export function boxes(view, isLarge) {
  const panels = view.panels.map((panel) => drawPanel(view, panel, isLarge));
  return element("div", "box-panels", panels);
}

function drawPanel(view, panel, isLarge) {
  const masks = Object.entries(panel.layers).map(([mark, src]) => {
    const layer = element("div", `mask is-${mark}`);
    layer.style.maskImage = `url("${src}")`;
    return layer;
  });
  const drawing = outlines(panel.shapes, view.origin, masks.length > 0);
  const names = labels(panel.shapes, view.ratio, isLarge);
  const figure = stage(view, panel.title, masks.reverse(), drawing, names);
  const toggles = Object.entries(panel.counts).map(([mark, count]) => {
    const toggle = () => {
      const isHidden = figure.classList.toggle(`without-${mark}`);
      node.setAttribute("aria-pressed", !isHidden);
    };
    const node = button(`is-${mark}`, toggle, element("i", "swatch"), `${count} ${mark}`);
    return having(node, { "aria-pressed": "true", title: "Show or hide" });
  });
  return element(
    "div",
    "",
    figure,
    element("div", "sample-legend", toggles.length ? toggles : "No objects, and no detections."),
    ["missed", "false"].map((mark) => listed(panel, mark, isLarge ? Infinity : MOST_LISTED)),
    panel.undrawn > 0 && soft(`${panel.undrawn} more are counted, and not outlined.`),
  );
}

function outlines(shapes, origin, hasMasks) {
  const faint = new Set(shapes.filter(({ mark }) => mark === "false").slice(MOST_BOLD));
  const drawn = shapes.map((shape) => {
    const side = shape.score === null ? "target" : "prediction";
    const classes = `is-${shape.mark} ${side}${faint.has(shape) ? " faint" : ""}`;
    const title = svg("title", {}, `${textOf(shape)}: ${shape.mark} ${side}`);
    return svg("polygon", { points: shape.points.join(" "), class: classes }, title);
  });
  if (origin) drawn.push(svg("path", { d: `M${origin}m-16 0h32m-16-16v32` }));
  const frame = { viewBox: "0 0 1000 1000", preserveAspectRatio: "none" };
  // Errors come first, and are drawn last, on top.
  return svg("svg", { ...frame, class: hasMasks && "over-masks" }, ...drawn.reverse());
}

// Names as many shapes as fit without overlap, errors first, going by the picture's likely width.
function labels(shapes, ratio, isLarge) {
  const pixels = isLarge
    ? Math.min(innerWidth - 60, 0.7 * innerHeight * ratio)
    : 300 * Math.min(1, ratio);
  const height = (15_000 * ratio) / pixels;
  const placed = [];
  for (const shape of shapes) {
    const [xs, ys] = [0, 1].map((axis) => shape.points.filter((_, at) => at % 2 === axis));
    const isOutside = [xs, ys].some((all) => Math.min(...all) > 1000 || Math.max(...all) < 0);
    if (isOutside || (shape.mark === "matched" && shape.score === null)) continue;
    const width = (1000 * (6 * textOf(shape).length + 6)) / pixels;
    const x = Math.max(0, Math.min(...xs, 1000 - width));
    const beside = placed.filter((one) => x < one.x + one.width && one.x < x + width);
    // Above the shape, or else below it.
    const y = [Math.min(...ys) - height, Math.max(...ys)]
      .map((top) => Math.max(0, Math.min(top, 1000 - height)))
      .find((top) => beside.every((one) => Math.abs(top - one.y) >= height));
    const most = shape.mark === "missed" || shape.mark === "false" ? MOST_BOLD : MOST_LISTED;
    if (y !== undefined && (isLarge || placed.length < most)) placed.push({ x, y, width, shape });
  }
  return placed.map(({ x, y, shape }) => {
    const label = element("span", `box-label is-${shape.mark}`, textOf(shape));
    Object.assign(label.style, { left: `${x / 10}%`, top: `${y / 10}%` });
    return label;
  });
}

// The errors in words, since not every label fits in the picture.
function listed(panel, mark, most) {
  const shapes = panel.shapes.filter((one) => one.mark === mark);
  const shown = [...Map.groupBy(shapes, textOf)].slice(0, most);
  const rest = panel.counts[mark] - shown.flatMap(([, same]) => same).length;
  const texts = shown.map(([text, { length }]) => (length > 1 ? `${text} ×${length}` : text));
  const all = `${texts.join(", ")}${rest > 0 ? ` and ${rest} more` : ""}`;
  return shown.length > 0 && element("p", `box-list is-${mark}`, element("b", "", `${mark} `), all);
}
