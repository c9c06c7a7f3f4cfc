// The table of runs by tasks, from aggregator/report/task_table.py, and the choice of a baseline.

import {
  button,
  card,
  dropdown,
  each,
  element,
  having,
  remark,
  section,
  soft,
  tableOf,
  waiting,
} from "../elements.js";
import { count, naturalOrder } from "../format.js";
import { choose, chosen } from "../view.js";

const MOST_BASELINES = 200;
const NOTES_SHOWN = 8;

// As `--baseline` spells it.
export const rowOf = (one) => `${one.run}:${one.step}`;

// Of too many steps it offers each run's latest, and the one that is open.
export function baselinePicker(evaluations, open) {
  const complete = evaluations.filter((one) => one.state === "complete");
  const latest = [...Map.groupBy(complete, (one) => one.run).values()].map((run) => run.at(-1));
  const isCut = new Set(complete.map(rowOf)).size > MOST_BASELINES;
  const offered = isCut ? [...latest, ...complete.filter((one) => one === open)] : complete;
  const current = chosen("baseline") ?? "";
  const rows = [...new Set([...offered.map(rowOf), current])].filter(Boolean).sort(naturalOrder);
  const options = [["", "none"], ...rows.map((one) => [one, one])];
  return element(
    "div",
    "controls",
    dropdown("Baseline", options, current, (one) => choose({ baseline: one || null })),
    isCut && element("span", "soft", "To choose an earlier step, open it first."),
  );
}

function grid({ titles, rows }, catalogue, { open, show }, baseline) {
  const cell = (found) => {
    const [one, text] = [catalogue.find(found.key), found.text];
    const node = element("td", found.verdict, one ? button("plain", () => show(one), text) : text);
    return having(node, { "aria-current": Boolean(one) && one === open });
  };
  const line = (row) => {
    const said = `step ${row.step}${rowOf(row) === baseline ? ", baseline" : ""}`;
    const name = element("td", "", row.run, " ", element("small", "soft", said));
    return element("tr", "", name, row.cells.map(cell));
  };
  const inOrder = rows.toSorted((a, b) => naturalOrder(a.run, b.run) || a.step - b.step);
  return element("div", "scroll", tableOf("", each("th", ["Run", ...titles]), inOrder.map(line)));
}

// `reply` is the daemon's, or else has the table that the report holds.
export function tasksTable(reply, catalogue, view, live) {
  const { found, isBehind } = reply;
  const notes = found?.table.notes.map((one) => soft(one)) ?? [];
  const more = notes.splice(NOTES_SHOWN);
  return section(
    "tasks",
    ["Runs by tasks", isBehind && found && element("span", "soft", " updating…")],
    card(
      "",
      !live && "To test the rows against one of them, run `aggregator table DIR --baseline RUN`.",
      live && baselinePicker(catalogue.all, view.open),
      found
        ? grid(found.table, catalogue, view, live && chosen("baseline"))
        : waiting(reply, "Reading the samples…"),
      found?.left_out && remark("note", found.left_out),
      notes,
      more.length > 0 &&
        element("details", "", element("summary", "soft", count(more.length, "more note")), more),
    ),
  );
}
