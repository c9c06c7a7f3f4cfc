// Reads the URL's choices against the evaluations that there are.

import { reveal } from "../elements.js";
import { shortNames } from "../format.js";
import { mixedRecipes } from "../runs/recipes.js";
import { bestOf, filtered, metricsOf, runsOf, sorted } from "../runs/standings.js";
import { choose, chosen, directionsOf } from "../view.js";

const MOST_RUNS = 200;
const COLOURS = 8;

// The best step of several runs, or the latest of one. In a report, one that has its samples.
function firstShown(data, among) {
  const detailed = among.filter((one) =>
    data.live ? one.samples !== null : data.details[one.key],
  );
  const last = detailed.at(-1) ?? among.findLast((one) => one.samples !== null) ?? among.at(-1);
  const peers = detailed.filter((one) => one.name === last.name);
  if (peers.every((one) => one.run === last.run)) return last;
  const metric = chosen("metric") ?? data.leading[last.name];
  const higher = directionsOf(data.directions[last.name]).higherIsBetter(metric);
  const bests = runsOf(peers, metric, higher).map((run) => run.best);
  return bestOf(bests, metric, higher) ?? last;
}

function orderOf(higher) {
  const column = chosen("sort");
  if (column) return { column, descending: chosen("order") === "down" };
  return { column: higher === null ? "run" : "best", descending: higher === true };
}

// Gives the runs to list and to draw. The open run is always among them, unless filtered out.
function listed(runs, order, metric, open) {
  const matching = sorted(filtered(runs, chosen("filter") ?? ""), order, metric);
  const rows = matching.filter((one, at) => at < MOST_RUNS || one.run === open?.run);
  const coloured = runs.length <= COLOURS ? runs : rows.slice(0, COLOURS - 2);
  const colours = new Map(coloured.map((one, at) => [one.run, `colour-${at}`]));
  const short = shortNames(
    rows.map((one) => one.run),
    30,
  );
  return { rows, matching: matching.length, colours, short };
}

// `defaults` are the choices that the URL lacks. Once there, no update can move them.
export function readChoices(data, catalogue) {
  const link = chosen("key");
  const fallback = link === null || !catalogue.find(link) ? firstShown(data, catalogue.all) : null;
  const open = link === null ? fallback : catalogue.find(link);
  const { name } = open ?? fallback;
  const peers = catalogue.all.filter((one) => one.name === name);
  const metrics = metricsOf(peers);
  const usual = data.leading[name] ?? metrics[0] ?? null;
  const metric = metrics.includes(chosen("metric")) ? chosen("metric") : usual;
  const directions = directionsOf(data.directions[name]);
  const higher = directions.higherIsBetter(metric);
  const [runs, order] = [runsOf(peers, metric, higher), orderOf(higher)];
  const select = (one) =>
    choose({
      key: catalogue.linkTo(one),
      samples: null,
      ...(one.name !== name && { metric: null, sort: null, order: null }),
    });
  return {
    open,
    fallback,
    name,
    metrics,
    mixed: mixedRecipes(peers, metrics),
    metric,
    higher,
    directions,
    runs,
    order,
    ...listed(runs, order, metric, open),
    show(one) {
      select(one);
      reveal("evaluation");
    },
    showName(other) {
      const named = catalogue.all.filter((one) => one.name === other);
      const sameRun = named.filter((one) => one.run === open?.run);
      select(firstShown(data, sameRun.length ? sameRun : named));
    },
    defaults: { key: link ?? catalogue.linkTo(open), metric: chosen("metric") ?? metric },
  };
}
