// Tells apart the values of one metric that were made in different ways.

import { element, remark } from "../elements.js";
import { count, someOf } from "../format.js";

const MOST_LISTED = 4;

// From aggregator/planning/methods.py. Only values with equal texts can be compared.
export function methodOf({ methods }, metric) {
  return methods[Object.hasOwn(methods, metric) ? metric : ""];
}

// Gives each metric that has several recipes, with the evaluations that each of those made.
export function mixedRecipes(evaluations, metrics) {
  const complete = evaluations.filter((one) => one.state === "complete");
  const byMethod = (metric) =>
    Map.groupBy(
      complete.filter((one) => Number.isFinite(one.metrics[metric])),
      (one) => methodOf(one, metric),
    );
  return new Map(metrics.map((one) => [one, byMethod(one)]).filter(([, all]) => all.size > 1));
}

// "recipe 2", or null if the metric has only one.
export function recipeLabel(mixed, one, metric) {
  const at = [...(mixed.get(metric)?.keys() ?? [])].indexOf(methodOf(one, metric));
  return at < 0 ? null : `recipe ${at + 1}`;
}

// The sample counts of the complete evaluations of some runs.
export function sampleCounts(runs) {
  const complete = runs.flatMap((run) => run.steps).filter((one) => one.state === "complete");
  return [...new Set(complete.map((one) => one.samples))];
}

// Gives what each method has that not all of the others have.
export function differencesOf(methods) {
  const parts = methods.map((one) => one.split("; "));
  const isShared = (part) => parts.every((all) => all.includes(part));
  return parts.map((own) => own.filter((part) => !isShared(part)).join(", ") || "the defaults");
}

function placesOf(evaluations) {
  const place = ([run, steps]) => {
    const [first, last] = [steps[0].step, steps.at(-1).step];
    const span = `${count(steps.length, "step")} from ${first} to ${last}`;
    return `${run}, ${steps.length > 1 ? span : `step ${first}`}`;
  };
  return someOf([...Map.groupBy(evaluations, (one) => one.run)].map(place), "; ", MOST_LISTED);
}

export function recipeRemarks(mixed) {
  const textOf = (metric) => {
    const [methods, made] = [[...mixed.get(metric).keys()], [...mixed.get(metric).values()]];
    const line = (own, at) => `Recipe ${at + 1} has ${own} (${placesOf(made[at])}).`;
    return someOf(differencesOf(methods).map(line), " ", MOST_LISTED);
  };
  return [...Map.groupBy(mixed.keys(), textOf)].map(([text, metrics]) =>
    remark(
      "recipes",
      element("b", "", someOf(metrics, ", ", MOST_LISTED)),
      ": not computed in the same way everywhere. Values by different recipes are not joined or ",
      `ranked together, and a run's best is by its latest recipe. ${text}`,
    ),
  );
}
