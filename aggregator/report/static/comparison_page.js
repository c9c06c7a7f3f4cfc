// The page that `aggregator compare -o` writes.

import { comparison } from "./comparison.js";

const found = JSON.parse(document.getElementById("data").textContent);
const higherIsBetter = (key) => found.directions[key] ?? null;

document.title = `${found.a.run} and ${found.b.run} - Gatherless`;
document.querySelector("main").replaceChildren(comparison(found, { higherIsBetter }));
