// The chosen metric over the steps, and a few others beside it.

import { button, element, having, remark, section } from "../elements.js";
import { count } from "../format.js";
import { choose } from "../view.js";
import { curves } from "./curves.js";

const MOST_CHARTS = 5;

export function trends(view) {
  if (!view.rows.some((run) => run.steps.length > 1) || view.metric === null) return null;
  const metrics = [view.metric, ...view.metrics.filter((one) => one !== view.metric)];
  const cards = metrics.slice(0, MOST_CHARTS).flatMap((metric, at) => {
    const drawn = curves(view, metric, at === 0 ? 6 : 4);
    if (!drawn) return [];
    const card = element(
      "div",
      at === 0 ? "card main" : "card",
      element(
        "h3",
        "",
        button("plain", () => choose({ metric }), metric),
      ),
      drawn.plot,
      view.mixed.has(metric) &&
        element("p", "", "These values are by different recipes. A line breaks at each change."),
      drawn.beyond > 0 &&
        element("p", "", `Drawn at the edge: ${count(drawn.beyond, "far worse value")}.`),
    );
    return having(card, { "data-key": metric });
  });
  return (
    cards.length > 0 &&
    section(
      "trends",
      "Over steps",
      element("div", `trends of-${cards.length}`, cards),
      metrics.length > MOST_CHARTS &&
        remark(
          "note",
          `These are ${MOST_CHARTS} of ${count(metrics.length, "metric")}. Choose any other under Metric.`,
        ),
    )
  );
}
