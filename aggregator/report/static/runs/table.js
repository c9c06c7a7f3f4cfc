// The table of runs, and its controls.

import {
  badge,
  button,
  dropdown,
  element,
  having,
  remark,
  section,
  soft,
  tableOf,
} from "../elements.js";
import { count, naturalOrder, number, numberAmong, shortNames } from "../format.js";
import { choose, chosen } from "../view.js";
import { methodOf, recipeLabel, recipeRemarks, sampleCounts } from "./recipes.js";
import { bestOf, scoreOf, stateOf, usualSamples } from "./standings.js";

const MOST_COLUMNS = 12;
const MOST_DIGITS = 7;

function controls(view, names) {
  const { metric, metrics, higher, runs } = view;
  const options = (texts) => {
    const short = shortNames(texts, 44);
    return texts.map((one) => [one, short.get(one)]);
  };
  const direction = (value, text) =>
    having(
      button("", () => view.directions.prefer(metric, value), text),
      { "aria-pressed": String(higher === value) },
    );
  const filter = having(element("input"), {
    type: "search",
    placeholder: "Filter runs",
    "aria-label": "Filter runs",
    value: chosen("filter") ?? "",
    oninput: ({ target }) => choose({ filter: target.value || null }, { replace: true }),
  });
  return element(
    "div",
    "controls",
    names.length > 1 && dropdown("Evaluation", options(names), view.name, view.showName),
    metric !== null && [
      dropdown("Metric", options(metrics), metric, (one) => choose({ metric: one })),
      element(
        "span",
        "switch",
        direction(true, "Higher is better"),
        direction(false, "Lower is better"),
      ),
    ],
    (runs.length > 1 || chosen("filter")) && filter,
  );
}

function heading({ order }, column, text, startsDown, className = "") {
  const isSorted = order.column === column;
  const down = isSorted ? !order.descending : startsDown;
  const sort = () => choose({ sort: column, order: down ? "down" : "up" });
  return having(element("th", className, button("plain", sort, text)), {
    "aria-sort": isSorted && (order.descending ? "descending" : "ascending"),
  });
}

function grid(view, pair, others, isUneven) {
  const { rows, metric, higher, open, show } = view;
  const formatOf = (pick, key) =>
    numberAmong(
      rows.map((one) => scoreOf(one[pick], key)),
      MOST_DIGITS,
    );
  const formats = { best: formatOf("best", metric), latest: formatOf("latest", metric) };
  const otherFormats = others.map((key) => formatOf("shown", key));
  const recipe = (one, key) => {
    const label = scoreOf(one, key) !== null && recipeLabel(view.mixed, one, key);
    return label && element("small", "recipe", ` ${label}`);
  };
  const usual = usualSamples(rows.map((one) => one.best ?? one.latest).filter(Boolean));
  const stepCell = (run, pick) => {
    const one = run[pick];
    if (!one || !Object.hasOwn(one.metrics, metric)) return element("td", `figure ${pick}`, "–");
    const opens = (event) => {
      event.stopPropagation();
      show(one);
    };
    const value = element("b", "", formats[pick](scoreOf(one, metric)));
    const step = element("small", "", `step ${one.step}`);
    const size = isUneven && element("small", "size", count(one.samples, "sample"));
    const opener = button("plain", opens, value, " ", step, recipe(one, metric), size);
    return element("td", `figure ${pick} ${one.samples === usual ? "" : "unlike"}`, opener);
  };
  const line = (run) => {
    const compared = pair.sides.filter((one) => run.steps.includes(one));
    const tick = having(element("input"), {
      type: "checkbox",
      title: "Compare",
      "aria-label": `Compare ${run.run}`,
      checked: compared.length > 0,
      disabled: run.shown.state !== "complete",
      onclick: (event) => event.stopPropagation(),
      onchange: () => (compared.length ? pair.remove(compared) : pair.add(run.shown)),
    });
    const swatch = element("i", `swatch ${view.colours.get(run.run) ?? ""}`);
    const name = having(element("button", "plain", swatch, view.short.get(run.run)), {
      title: run.run,
    });
    const cells = [
      element("td", "tick", tick),
      element("td", "run", name),
      stepCell(run, "best"),
      stepCell(run, "latest"),
      element("td", "", badge(stateOf(run.last))),
      ...others.map((key, at) => {
        const has = run.shown.state === "complete" && Object.hasOwn(run.shown.metrics, key);
        const value = has ? otherFormats[at](scoreOf(run.shown, key)) : "–";
        return element("td", "figure", value, recipe(run.shown, key));
      }),
    ];
    return having(element("tr", "", cells), {
      "data-key": run.run,
      "aria-current": run.run === open?.run,
      onclick: () => show(run.shown),
    });
  };
  const short = shortNames(others, 22);
  const heads = [
    having(element("th", "tick"), { "aria-label": "Compare" }),
    heading(view, "run", "Run", false),
    heading(view, "best", "Best", higher !== false, "figure"),
    heading(view, "latest", "Latest", higher !== false, "figure"),
    heading(view, "state", "State", false),
    ...others.map((key) => {
      const down = view.directions.higherIsBetter(key) !== false;
      return having(heading(view, `at.${key}`, short.get(key), down, "figure"), { title: key });
    }),
  ];
  return element("div", "scroll", tableOf("", heads, rows.map(line)));
}

// Names the best run, of each recipe if there are several.
function bestRuns({ runs, metric, higher, mixed, show }, isUneven) {
  if (metric === null) return null;
  if (higher === null)
    return remark("", `To see the best step, say whether higher or lower is better for ${metric}.`);
  const bests = runs.map((one) => one.best).filter(Boolean);
  return [...Map.groupBy(bests, (one) => methodOf(one, metric)).values()].map((alike) => {
    const best = bestOf(alike, metric, higher);
    const [value, label] = [scoreOf(best, metric), recipeLabel(mixed, best, metric)];
    const isTie = (one) => one.samples === best.samples && scoreOf(one, metric) === value;
    const ties = alike.filter(isTie).length - 1;
    const over = isUneven ? ` over ${count(best.samples, "sample")}` : "";
    const where = runs.length > 1 ? `${best.run}, step ${best.step}` : `step ${best.step}`;
    return element(
      "p",
      "verdict",
      `Best ${metric}${label ? ` by ${label}` : ""}${over}: `,
      element("b", "", number(value)),
      " at ",
      button("link", () => show(best), where),
      ties > 0 && `, tied with ${count(ties, "other run")}`,
    );
  });
}

export function runsTable(view, evaluations, pair) {
  const { runs, rows, matching, metric, metrics } = view;
  const names = [...new Set(evaluations.map((one) => one.name))].sort(naturalOrder);
  const others = metrics.filter((one) => one !== metric);
  const wanted = chosen("metric");
  const sizes = sampleCounts(runs);
  const isUneven = sizes.length > 1;
  const notes = [
    sizes.length === 1 && `Each value is over ${count(sizes[0], "sample")}.`,
    matching < runs.length && `${number(matching)} of ${count(runs.length, "run")} match.`,
    others.length > 0 &&
      `The other metrics are those of each run's ${view.higher === null ? "latest" : "best"} step.`,
    runs.length > 1 && "Tick two runs to compare them.",
  ];
  return section(
    "runs",
    `Runs (${number(runs.length)})`,
    element(
      "div",
      "card",
      controls(view, names),
      metric !== null &&
        wanted !== metric &&
        remark("", `This link names the metric ${wanted}, which no run has here.`),
      recipeRemarks(view.mixed),
      isUneven &&
        remark(
          "sizes",
          "The numbers of samples differ. Values over different numbers are not joined or ranked together.",
        ),
      bestRuns(view, isUneven),
      grid(view, pair, others.slice(0, MOST_COLUMNS), isUneven),
      soft(notes.filter(Boolean).join(" ")),
      rows.length < matching &&
        remark(
          "note",
          `The table and the curves have ${rows.length} of ${count(matching, "run")}. Sort or filter to see the others.`,
        ),
      others.length > MOST_COLUMNS &&
        remark(
          "note",
          `The table has ${MOST_COLUMNS + 1} of ${count(metrics.length, "metric")}. Choose any other under Metric.`,
        ),
    ),
  );
}
