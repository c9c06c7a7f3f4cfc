// The title, what there is, and a warning when the page has stopped following.

import { button, element, having } from "../elements.js";
import { count, number } from "../format.js";
import { hasStopped } from "../progress.js";

export function header({ title, live }, evaluations, isFollowing) {
  const stopped = evaluations.filter(hasStopped).length;
  const runs = new Set(evaluations.map((one) => one.run)).size;
  const status = !live ? "report" : isFollowing ? "live" : "not updating";
  return element(
    "header",
    "",
    element("h1", "", title),
    element("span", "soft", `${count(runs, "run")} · ${count(evaluations.length, "evaluation")}`),
    stopped > 0 &&
      button(
        "link state failed",
        () => document.getElementById("stopped").scrollIntoView(),
        `${number(stopped)} failed or abandoned`,
      ),
    element("span", `status ${status === "live" ? "on" : ""}`, `Gatherless, ${status}`),
  );
}

export function warning({ problem, updatedAt }) {
  if (!problem) return null;
  const since = updatedAt
    ? `The last update was at ${new Date(updatedAt).toLocaleString()}, so these numbers may be out of date.`
    : "There has been no update yet.";
  const node = element("p", "", element("b", "", problem), " ", since);
  return having(node, { id: "warning", role: "alert" });
}
