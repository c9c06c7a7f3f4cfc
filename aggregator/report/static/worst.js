// The worst samples.

import { card, section } from "./elements.js";
import { sampleCards } from "./samples.js";

export function worst({ worst: found }) {
  if (!found?.rows.length) return null;
  return section("worst", "Worst samples", card("", found.note, sampleCards(found)));
}
