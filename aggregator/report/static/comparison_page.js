// The page that `aggregator compare -o` writes.

import { comparison } from "./comparison.js";
import { Slot } from "./shell/slots.js";
import { directionsOf, onChoice } from "./view.js";

const found = JSON.parse(document.getElementById("data").textContent);
const slot = new Slot();
const draw = () =>
  slot.replace(location.hash, () => [comparison(found, directionsOf(found.directions))]);

document.title = `${found.a.run} and ${found.b.run} - Gatherless`;
document.querySelector("main").replaceChildren(slot.node);
onChoice(draw);
draw();
