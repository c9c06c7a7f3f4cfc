// Each part of the page, from the data of aggregator/report/views.py.

const seriesOf = (one) => `${one.run} / ${one.name}`;
const labelOf = (one) => `${seriesOf(one)}, step ${one.step}`;
const rangeOf = ([low, high]) => `${number(low)} to ${number(high)}`;

function tiles(evaluation, details) {
  return element("div", "grid tiles", Object.entries(evaluation.metrics).map(([name, value]) => {
    const interval = details?.intervals[name];
    const range = interval && element("span", "", rangeOf(interval));
    return element("div", "card tile", element("span", "", name), element("b", "", number(value)), range);
  }));
}

function remarks(evaluation, details) {
  const keysByNote = new Map();
  for (const [key, note] of Object.entries(details?.notes ?? {})) keysByNote.set(note, [...(keysByNote.get(note) ?? []), key]);
  return [
    evaluation.error && element("p", `remark ${evaluation.state}`, badge(evaluation.state), " ", evaluation.error),
    ...(details?.health.findings ?? []).map((text) => element("p", "remark", text)),
    ...[...keysByNote].map(([note, keys]) => element("p", "soft", `${keys.join(", ")}: ${note}`)),
  ];
}

function trends(evaluations, selected) {
  const peers = evaluations.filter((one) => one.name === selected.name && one.state === "complete");
  if (peers.length < 2) return null;
  const several = new Set(peers.map(seriesOf)).size > 1;
  const names = Object.keys((selected.state === "complete" ? selected : peers.at(-1)).metrics).slice(0, 12);
  const cards = names.flatMap((name) => {
    const rows = peers.filter((one) => typeof one.metrics[name] === "number").map((one) => ({ series: one.run, step: one.step, value: one.metrics[name] }));
    return rows.length > 1 ? [card(name, "", chart({ kind: "trend", rows, several }))] : [];
  });
  return cards.length > 0 && section("trends", "Over steps", element("div", "grid trends", cards));
}

function unfinished(evaluations) {
  const troubled = evaluations.filter((one) => one.error).slice(-20);
  return troubled.length > 0 && section("unfinished", "Unfinished or failed", troubled.map((one) => {
    const most = Math.max(1, ...one.ranks.map((rank) => rank.rows));
    const rows = one.ranks.map((rank) => {
      const bar = Object.assign(element("progress"), { max: most, value: rank.rows });
      return [rank.rank, rank.host, badge(rank.state), bar, number(rank.rows), `${Math.round(rank.elapsed_seconds)} s`];
    });
    const ranks = rows.length > 0 && table([one.progress ? "worker" : "rank", "host", "state", "", one.progress ? "samples" : "rows", "elapsed"], rows);
    return card(labelOf(one), "", element("p", "", badge(one.state), " ", one.error), ranks);
  }));
}

function pictures({ pictures: found }) {
  const cards = found.map((picture) => card(picture.title, picture.note, chart(picture)));
  return cards.length > 0 && section("pictures", "Where it goes wrong", element("div", "grid", cards));
}

function slices({ slices: byColumn }) {
  const cards = Object.entries(byColumn).filter(([, found]) => found.length).map(([column, found]) => {
    const names = Object.keys(found[0].metrics);
    const cell = ({ metrics, intervals }, name) => number(metrics[name]) + (intervals[name] ? ` (${rangeOf(intervals[name])})` : "");
    const rows = found.map((one) => [String(one.value), number(one.samples), ...names.map((name) => cell(one, name))]);
    return card("", "", table([column, "samples", ...names], rows));
  });
  return cards.length > 0 && section("slices", "Slices", cards);
}

function worst({ worst: found }) {
  if (!found?.rows.length) return null;
  const cell = (field) => field.image ? Object.assign(element("img"), { src: field.image, alt: "thumbnail" }) : element("div", "text", field.text);
  const value = (one) => (found.measure ? [one] : []);
  const rows = found.rows.map((row) => [row.id, row.rank, ...value(number(row.value)), ...row.fields.map(cell)]);
  return section("worst", "Worst samples", card("", found.note, table(["id", "rank", ...value(found.measure), ...found.columns], rows)));
}

function health({ health: { ranks } }, evaluation) {
  const seconds = (value) => (value === null ? "unknown" : value < 1 ? `${(1000 * value).toFixed(1)} ms` : `${value.toFixed(2)} s`);
  const parts = ranks.flatMap(({ rank, ...one }) => Object.entries(
    one.data_seconds === null
      ? { "data and model": one.wall_seconds - one.log_seconds, log: one.log_seconds }
      : { model: one.model_seconds, data: one.data_seconds, log: one.log_seconds },
  ).map(([part, value]) => ({ rank, part, seconds: value })));
  const rows = ranks.map((one) => [one.rank, one.host, number(one.samples), ...["wall", "data", "model", "log"].map((part) => seconds(one[`${part}_seconds`]))]);
  const note = ranks.length < evaluation.world_size ? `The slowest ${ranks.length} of ${number(evaluation.world_size)} ranks.` : "";
  const grid = element("div", "grid", card("", "", chart({ kind: "time", rows: parts })), card("", note, table(["rank", "host", "samples", "wall", "data", "model", "log"], rows)));
  grid.style.setProperty("--column", "520px");
  return ranks.length > 0 && section("health", "Rank health", grid);
}

function coverage({ proof, meta }, evaluation) {
  if (!proof) return null;
  const verdict = proof.size === null
    ? [badge("unverified"), " No size was declared, so lost samples cannot be ruled out."]
    : [element("span", "state complete", "verified"), ` That is the declared size, ${number(proof.size)}.`];
  return section("coverage", "Proof of coverage", card("", `Attempt ${evaluation.attempt}${meta === null ? "" : `, meta ${JSON.stringify(meta)}`}`,
    element("p", "", `Ranks committed: ${number(proof.markers)} of ${number(evaluation.world_size)}. Shards that match their checksums: ${number(proof.shards)}, with ${number(proof.bytes)} bytes.`),
    element("p", "", `${number(proof.rows)} rows were logged and ${number(proof.duplicates)} dropped as repeats, which leaves ${number(proof.samples)} distinct samples.`),
    element("p", "", verdict)));
}
