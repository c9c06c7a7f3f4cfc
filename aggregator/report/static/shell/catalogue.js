// The evaluations that the page knows of, in order, and how a link names one.

import { naturalOrder } from "../format.js";

const stepOf = (one) => `${one.run}/${encodeURIComponent(one.name)}/${one.step}`;

export class Catalogue {
  // Counts the changes, so that a part of the page can tell cheaply whether to redraw.
  revision = 0;
  // The same, without the changes to progress, which come every second.
  scoresRevision = 0;
  all = [];
  #byKey = new Map();
  #byStep = new Map();

  update({ reset, changed, removed = [] }) {
    if (!reset && !changed.length && !removed.length) return;
    const isNew = (one) => one.version !== this.#byKey.get(one.key)?.version;
    if (reset || removed.length || changed.some(isNew)) this.scoresRevision += 1;
    if (reset) this.#byKey.clear();
    for (const key of removed) this.#byKey.delete(key);
    for (const one of changed) this.#byKey.set(one.key, one);
    const byText = (a, b) => (a === b ? 0 : naturalOrder(a, b));
    this.all = [...this.#byKey.values()].sort(
      (a, b) => byText(a.run, b.run) || byText(a.name, b.name) || a.step - b.step,
    );
    this.#byStep = Map.groupBy(this.all, stepOf);
    this.revision += 1;
  }

  // A link names the step, so it still holds after a rerun. Attempts that tie need their key.
  linkTo(one) {
    return this.#byStep.get(stepOf(one)).at(-1) === one ? stepOf(one) : one.key;
  }

  find(link) {
    return this.#byStep.get(link)?.at(-1) ?? this.#byKey.get(link);
  }
}
