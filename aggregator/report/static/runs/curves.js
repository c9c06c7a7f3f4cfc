// One metric over the steps, as plain SVG: a hundred runs redraw at each update with no flicker.
// Positions are percentages, so it follows its box and the theme with no script.

import { element, having, svg } from "../elements.js";
import { count, number } from "../format.js";
import { methodOf, recipeLabel } from "./recipes.js";
import { scale } from "./scale.js";
import { scoreOf } from "./standings.js";

const MOST_DOTS = 60;

// Leaves out values far on the worse side, since one run that diverged would flatten all others.
function valueRange(values, higher) {
  const inOrder = new Float64Array(values).sort();
  const cut = Math.floor(inOrder.length / 10);
  const [low, high] = [inOrder[cut], inOrder.at(-1 - cut)];
  const reach = 10 * (high - low) || Infinity;
  const near = inOrder.filter(
    (one) => (higher !== true || one >= low - reach) && (higher !== false || one <= high + reach),
  );
  return { low: near[0], high: near.at(-1), beyond: inOrder.length - near.length };
}

function axes(x, y) {
  return [
    ...y.ticks.flatMap(({ at, text }) => [
      svg("line", { class: "rule", x1: 0, x2: "100%", y1: `${100 - at}%`, y2: `${100 - at}%` }),
      svg("text", { class: "value", x: -6, y: `${100 - at}%` }, text),
    ]),
    ...x.ticks.map(({ at, text }) =>
      svg("text", { class: "step", x: `${at}%`, y: "100%", dy: 16 }, text),
    ),
  ];
}

function pointerHandlers(points, view, metric) {
  const nearest = ({ currentTarget, clientX, clientY }) => {
    const box = currentTarget.getBoundingClientRect();
    const distance = (point) =>
      Math.hypot(
        box.left + (point.x * box.width) / 100 - clientX,
        box.top + (point.y * box.height) / 100 - clientY,
      );
    return points.reduce((a, b) => (distance(b) < distance(a) ? b : a));
  };
  const clear = ({ currentTarget }) => {
    for (const node of currentTarget.querySelectorAll(".pointed")) node.remove();
  };
  const point = (event) => {
    const { one, x, y, path } = nearest(event);
    const label = recipeLabel(view.mixed, one, metric);
    const value = `${number(scoreOf(one, metric))} over ${count(one.samples, "sample")}`;
    const text = `step ${one.step}: ${value}${label ? `, ${label}` : ""}`;
    const name = view.runs.length > 1 && element("b", "which", view.short.get(one.run));
    const tip = element("div", "pointed tip", name, text);
    tip.style.cssText = `left: ${x}%; top: ${y}%; translate: -${x}% calc(-100% - 10px)`;
    clear(event);
    const plot = event.currentTarget;
    plot.querySelector(".lines").append(svg("path", { class: "pointed", d: path.d }));
    plot.firstChild.append(svg("circle", { class: "pointed", cx: `${x}%`, cy: `${y}%`, r: 4 }));
    plot.append(tip);
  };
  return {
    onpointermove: point,
    onpointerleave: clear,
    onclick: (event) => view.show(nearest(event).one),
  };
}

// Returns the plot, and how many values lie beyond its edge. It is null with nothing to draw.
export function curves(view, metric, ticks) {
  const has = (one) => scoreOf(one, metric) !== null;
  const scored = view.rows.flatMap((run) => run.steps.filter(has));
  if (scored.length < 2) return null;
  const values = scored.map((one) => scoreOf(one, metric));
  const { low, high, beyond } = valueRange(values, view.directions.higherIsBetter(metric));
  const allSteps = new Float64Array(scored.map((one) => one.step)).sort();
  const [x, y] = [scale(allSteps[0], allSteps.at(-1), ticks - 2, 1), scale(low, high, ticks)];
  const weight = (run) => 2 * (run === view.open?.run) + view.colours.has(run);
  const paths = [...Map.groupBy(scored, (one) => one.run)]
    .sort(([a], [b]) => weight(a) - weight(b))
    .map(([run, steps]) => {
      const path = {
        run,
        style: `${view.colours.get(run) ?? ""} ${run === view.open?.run ? "open" : ""}`,
      };
      const startsAt = (at) =>
        at === 0 ||
        at === steps.length ||
        steps[at - 1].samples !== steps[at].samples ||
        methodOf(steps[at - 1], metric) !== methodOf(steps[at], metric);
      path.points = steps.map((one, at) => ({
        one,
        path,
        // The line is not drawn across a change of recipe or of sample count.
        starts: startsAt(at),
        isAlone: startsAt(at) && startsAt(at + 1),
        x: x.at(one.step),
        y: 100 - y.at(scoreOf(one, metric)),
      }));
      path.d = path.points
        .map((at) => `${at.starts ? "M" : "L"}${Math.round(at.x * 100)},${Math.round(at.y * 100)}`)
        .join("");
      return path;
    });
  const points = paths.flatMap((path) => path.points);
  const hasDot = ({ one, path, isAlone }) =>
    one === view.open ||
    isAlone ||
    points.length <= MOST_DOTS ||
    (one.run === view.open?.run && path.points.length <= MOST_DOTS / 2);
  const drawing = svg(
    "svg",
    { role: "img", "aria-label": `${metric} over the steps` },
    svg("g", { class: "axes" }, axes(x, y)),
    svg(
      "svg",
      { class: "lines", viewBox: "0 0 10000 10000", preserveAspectRatio: "none" },
      paths.map(({ run, style, d }) =>
        svg("path", { class: `curve ${style}`, "data-key": run, d }),
      ),
    ),
    points.filter(hasDot).map((at) =>
      svg("circle", {
        class: `dot ${at.path.style} ${at.one === view.open ? "here" : ""}`,
        cx: `${at.x}%`,
        cy: `${at.y}%`,
        r: at.one === view.open ? 5 : 2.5,
      }),
    ),
  );
  const plot = having(element("div", "plot", drawing), pointerHandlers(points, view, metric));
  const longest = Math.max(...y.ticks.map(({ text }) => text.length));
  plot.style.marginLeft = `${6 + 6 * longest}px`;
  return { plot, beyond };
}
