// Vega-Lite specifications. Logged names reach them only as data.

const PALETTE = ["#3f7fe8", "#e8833a", "#2aa876", "#c75fd0", "#d9b01f", "#e2595b", "#38b3c9", "#8a93a3"];
const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
const quantity = (field, more) => ({ field, type: "quantitative", title: field.replaceAll("_", " "), ...more });
const share = (field, more) => quantity(field, { scale: { domain: [0, 1] }, ...more });
const category = (field, more) => ({ field, type: "nominal", ...more });
const diagonal = () => ({
  data: { values: [{ at: 0 }, { at: 1 }] },
  mark: { type: "line", color: colour("soft"), strokeDash: [3, 4], strokeWidth: 1 },
  encoding: { x: { field: "at", type: "quantitative", title: null }, y: { field: "at", type: "quantitative", title: null } },
});
const curve = (x, y) => ({
  mark: { type: "line", tooltip: true },
  encoding: { x: share(x), y: share(y), color: category("class"), order: quantity("recall") },
});

const CHARTS = {
  trend: ({ rows, several }) => ({
    height: 110,
    mark: { type: "line", point: rows.length < 120, tooltip: true },
    encoding: {
      x: quantity("step", { axis: { tickMinStep: 1, tickCount: Math.min(4, new Set(rows.map((row) => row.step)).size - 1 || 1), grid: false, format: "d" }, scale: { zero: false, nice: false } }),
      y: quantity("value", { title: null, scale: { zero: false }, axis: { tickCount: 4, format: ".4~g" } }),
      ...(several && { color: category("series", { title: null }) }),
    },
  }),
  confusion: ({ order }) => ({
    height: 290,
    encoding: {
      x: category("pred", { scale: { domain: order }, axis: { labelLimit: 70, labelAngle: order.some((n) => n.length > 2) ? -60 : 0 } }),
      y: category("target", { scale: { domain: order }, axis: { labelLimit: 80 } }),
      tooltip: [category("target"), category("pred"), quantity("count"), quantity("share", { format: ".1%" })],
    },
    layer: [
      { mark: "rect", encoding: { color: quantity("share", { legend: null, scale: { type: "sqrt", domain: [0, 1], range: [colour("faint"), colour("accent")], interpolate: "rgb" } }) } },
      ...(order.length > 12 ? [] : [{
        mark: { type: "text", fontSize: 10 },
        encoding: {
          text: quantity("count", { format: ".3~s" }),
          color: { condition: { test: "datum.share > 0.4", value: colour("card") }, value: colour("ink") },
        },
      }]),
    ],
  }),
  classes: ({ rows }) => ({
    height: Math.max(250, 12 * rows.length),
    mark: { type: "bar", tooltip: true },
    encoding: { y: category("class", { sort: null, title: null, axis: { labelLimit: 110 } }), x: share("value", { title: null }) },
  }),
  pr: () => curve("recall", "precision"),
  roc: ({ rows }) => {
    const corners = (at) => [...new Set(rows.map((row) => row.class))].map((name) => ({ class: name, recall: at, false_positive_rate: at }));
    return { data: { values: structuredClone([...corners(0), ...rows, ...corners(1)]) }, layer: [curve("false_positive_rate", "recall"), diagonal()] };
  },
  calibration: () => ({
    layer: [
      { mark: "line", encoding: { x: share("confidence"), y: share("observed") } },
      { mark: { type: "circle", tooltip: true, opacity: 0.9 }, encoding: { x: share("confidence"), y: share("observed"), size: quantity("samples", { legend: null, scale: { range: [15, 220] } }) } },
      diagonal(),
    ],
  }),
  residuals: () => ({
    mark: { type: "circle", opacity: 0.45, size: 18, tooltip: true },
    encoding: { x: quantity("pred", { scale: { zero: false } }), y: quantity("residual") },
  }),
  time: ({ rows }) => ({
    height: Math.min(260, 22 * new Set(rows.map((row) => row.rank)).size),
    mark: { type: "bar", tooltip: true },
    encoding: {
      y: { field: "rank", type: "ordinal", axis: { labelOverlap: true } },
      x: quantity("seconds", { axis: { tickCount: 5 } }),
      color: category("part", { title: null, scale: { domain: ["model", "data", "log", "data and model"].filter((part) => rows.some((row) => row.part === part)) } }),
    },
  }),
};

function theme() {
  const [soft, line] = [colour("soft"), colour("line")];
  const text = { labelColor: soft, titleColor: soft, titleFontWeight: 500 };
  return {
    background: "transparent",
    font: getComputedStyle(document.body).fontFamily,
    view: { stroke: null },
    mark: { color: colour("accent") },
    range: { category: PALETTE },
    axis: { ...text, gridColor: line, domainColor: line, tickColor: line },
    legend: { ...text, orient: "bottom", labelLimit: 110, columns: 3, symbolLimit: 9 },
  };
}

// The chart is drawn once its element is in the page, where it has a width.
function chart(picture) {
  const node = element("div", "chart");
  node.dataset.kind = picture.kind;
  node.draw = async () => {
    const spec = {
      width: "container", height: 250, autosize: { type: "fit-x", contains: "padding" }, padding: 2,
      data: { values: structuredClone(picture.rows) }, ...CHARTS[picture.kind](picture), config: theme(),
    };
    const dark = matchMedia("(prefers-color-scheme: dark)").matches;
    node.drawn = await vegaEmbed(node, spec, { actions: false, renderer: "svg", tooltip: { theme: dark ? "dark" : "light" } });
  };
  return node;
}
