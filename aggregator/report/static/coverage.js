// The proof that every sample was counted once.

import { badge, card, each, element, section } from "./elements.js";
import { number } from "./format.js";

export function coverage({ proof, meta, launch, weights }, { evaluation }) {
  if (!proof) return null;
  const check =
    proof.size === null
      ? [badge("unverified"), " No size was declared, so lost samples cannot be ruled out."]
      : [
          element("span", "state complete", "verified"),
          ` That is the declared size, ${number(proof.size)}.`,
        ];
  const identity = [
    evaluation.resume ?? `Attempt ${evaluation.attempt}`,
    launch && `launch ${launch}`,
    weights && `weights ${weights}`,
    meta !== null && `meta ${JSON.stringify(meta)}`,
  ];
  const writers = evaluation.resumable
    ? `Workers that took part: ${number(proof.workers)}. Samples begun again: ${number(proof.redone)}.`
    : `Ranks committed: ${number(proof.markers)} of ${number(evaluation.world_size)}.`;
  const lines = [
    `${writers} Shards that match their checksums: ${number(proof.shards)}, with ${number(proof.bytes)} bytes.`,
    `${number(proof.rows)} rows were logged and ${number(proof.duplicates)} dropped as repeats, which leaves ${number(proof.samples)} distinct samples.`,
    check,
  ];
  const note = identity.filter(Boolean).join(", ");
  return section("coverage", "Proof of coverage", card("", note, each("p", lines)));
}
