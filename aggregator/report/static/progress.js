// The evaluations that have no result.

import { badge, card, element, section, table } from "./elements.js";
import { labelOf, number } from "./format.js";

export function unfinished(evaluations) {
  const troubled = evaluations.filter((one) => one.error).slice(-20);
  return (
    troubled.length > 0 &&
    section(
      "unfinished",
      "Unfinished or failed",
      troubled.map((one) => {
        const most = Math.max(1, ...one.ranks.map((rank) => rank.rows));
        const rows = one.ranks.map((rank) => {
          const bar = Object.assign(element("progress"), { max: most, value: rank.rows });
          return [
            rank.rank,
            rank.host,
            badge(rank.state),
            bar,
            number(rank.rows),
            `${Math.round(rank.elapsed_seconds)} s`,
          ];
        });
        const ranks =
          rows.length > 0 &&
          table(
            [
              one.progress ? "worker" : "rank",
              "host",
              "state",
              "",
              one.progress ? "samples" : "rows",
              "elapsed",
            ],
            rows,
          );
        return card(labelOf(one), "", element("p", "", badge(one.state), " ", one.error), ranks);
      }),
    )
  );
}
