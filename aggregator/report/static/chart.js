// Draws Vega-Lite charts in the page's theme. Logged names reach them only as data.

const PALETTE = [
  "#3f7fe8",
  "#e8833a",
  "#2aa876",
  "#c75fd0",
  "#d9b01f",
  "#e2595b",
  "#38b3c9",
  "#8a93a3",
];
export const colour = (name) =>
  getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
export const quantity = (field, more) => ({
  field,
  type: "quantitative",
  title: field.replaceAll("_", " "),
  ...more,
});
export const share = (field, more) => quantity(field, { scale: { domain: [0, 1] }, ...more });
export const category = (field, more) => ({ field, type: "nominal", ...more });
// Vega groups by keys of plain objects, so a name that objects inherit gets an unseen ending.
export const asLabel = (name) => (name in Object.prototype ? `${name}\u200b` : name);
const dark = matchMedia("(prefers-color-scheme: dark)");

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

// It draws once it is in the page, where it has a width.
class VegaChart extends HTMLElement {
  #drawn = null;

  connectedCallback() {
    dark.addEventListener("change", this.draw);
    // After the next paint, so that the rest of the page does not wait for its charts.
    requestAnimationFrame(() => setTimeout(() => this.isConnected && this.draw()));
  }

  disconnectedCallback() {
    dark.removeEventListener("change", this.draw);
    this.#drawn?.then((drawn) => drawn.finalize());
  }

  draw = () => {
    this.#drawn?.then((drawn) => drawn.finalize());
    const spec = {
      width: "container",
      height: 250,
      autosize: { type: "fit-x", contains: "padding" },
      padding: 2,
      ...structuredClone(this.specOf()),
      config: theme(),
    };
    const tooltip = { theme: dark.matches ? "dark" : "light" };
    this.#drawn = vegaEmbed(this, spec, { actions: false, renderer: "svg", tooltip });
    this.#drawn.then(({ view }) =>
      view.addEventListener("click", (_, item) => item?.datum && this.onPick?.(item.datum)),
    );
  };
}
customElements.define("vega-chart", VegaChart);

// `specOf` is called again when the theme changes. `onPick` gets the datum of a clicked mark.
export function chart(kind, specOf, onPick) {
  const node = Object.assign(new VegaChart(), { className: "chart", specOf, onPick });
  node.dataset.kind = kind;
  return node;
}
