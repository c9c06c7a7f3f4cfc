// Numbers and names as text.

const DIGITS = 4;
const MOST_DIGITS = 17;

const grouped = new Intl.NumberFormat("en-US");

function withDigits(value, digits) {
  if (value === null || value === undefined) return "null";
  if (Number.isSafeInteger(value)) return grouped.format(value);
  const size = Math.abs(value);
  if (size < 1e-5) return value.toExponential(digits - 1);
  // A score that falls short must not read as a perfect 1, unless only by rounding error.
  const falls = size < 1 - 1e-12 && Number(size.toPrecision(digits)) === 1;
  if (falls) return withDigits(value, digits + 1);
  if (size < 100 || size >= 1e15) return value.toPrecision(digits);
  const decimals = Math.max(2, digits - Math.floor(Math.log10(size)) - 1);
  return value.toLocaleString("en-US", {
    minimumFractionDigits: 1,
    maximumFractionDigits: decimals,
  });
}

// Four significant digits. A large fraction keeps two decimals: 1,000.2 is not 1,000.
export const number = (value) => withDigits(value, DIGITS);

// Returns a `number` with just enough digits to tell these values apart, up to `most`.
export function numberAmong(values, most = MOST_DIGITS) {
  const distinct = [...new Set(values.filter(Number.isFinite))];
  const read = (digits) => distinct.map((one) => +withDigits(one, digits).replaceAll(",", ""));
  const apart = new Set(read(most)).size;
  let digits = DIGITS;
  while (digits < most && new Set(read(digits)).size < apart) digits += 1;
  return (value) => withDigits(value, digits);
}

// Looks up a user's text, which may be "constructor" or another name that every object inherits.
export const own = (object, key) => (Object.hasOwn(object, key) ? object[key] : undefined);

export const count = (howMany, noun) => `${number(howMany)} ${noun}${howMany === 1 ? "" : "s"}`;

export const signed = (value) => (value > 0 ? `+${number(value)}` : number(value));

// Lists the first `most` texts, and counts the others.
export function someOf(texts, separator, most) {
  const more = texts.length - most;
  return texts.slice(0, most).join(separator) + (more > 0 ? ` and ${more} more` : "");
}

export function duration(seconds) {
  const [whole, minutes] = [Math.round(seconds), Math.round(seconds / 60)];
  if (whole < 90) return `${whole} s`;
  if (minutes < 90) return `${minutes} min`;
  if (minutes < 48 * 60) return `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
  return `${Math.round(minutes / (24 * 60))} days`;
}

const { compare } = new Intl.Collator("en", { numeric: true });
// The collator reads a fraction's digits as a whole number, so they get one length.
const padded = (name) => name.replace(/(?<![\d.])0\.\d+(?!\.?\d)/g, (one) => one.padEnd(20, "0"));

// Puts trial-2 before trial-10, and lr-0.003 before lr-0.01.
export const naturalOrder = (a, b) => compare(padded(a), padded(b));

// Maps each name to about `limit` characters: its start, and where it parts from the others.
export function shortNames(names, limit = 24) {
  const sorted = [...new Set(names)].sort();
  const letters = sorted.map((name) => [...name]);
  const shared = letters.slice(1).map((one, at) => sharedLength(letters[at], one));
  const short = letters.map((one, at) => {
    const forks = new Set([0]);
    for (const side of [shared.slice(0, at).reverse(), shared.slice(at)]) {
      let least = Infinity;
      for (const length of side) {
        least = Math.min(least, length);
        forks.add(least);
      }
    }
    return shorten(one, forks, limit);
  });
  const isUnique = (text) => short.indexOf(text) === short.lastIndexOf(text);
  return new Map(sorted.map((name, at) => [name, isUnique(short[at]) ? short[at] : name]));
}

function sharedLength(first, second) {
  const at = first.findIndex((letter, index) => letter !== second[index]);
  return at < 0 ? first.length : at;
}

function shorten(letters, forks, limit) {
  let text = letters.join("");
  for (let reach = limit; reach > 1 && [...text].length > limit; reach -= 1) {
    const kept = letters.map(() => false);
    for (const fork of forks) {
      // It starts at a word, if one begins within reach.
      const earliest = Math.max(0, fork - reach);
      const gap = letters.slice(earliest, fork).findIndex((one) => /[^\p{L}\p{N}.]/u.test(one));
      const start = earliest && earliest + gap + 1;
      kept.fill(true, start, fork + reach);
    }
    const stays = (at) => kept[at] || (kept[at - 1] && (kept[at + 1] ?? true));
    text = letters.map((letter, at) => (stays(at) ? letter : kept[at - 1] ? "…" : "")).join("");
  }
  return text;
}

export const seriesOf = (one) => `${one.run} / ${one.name}`;
export const labelOf = (one) => `${seriesOf(one)}, step ${one.step}`;

export function rangeOf(ends) {
  return ends.map(numberAmong(ends, 8)).join(" to ");
}
