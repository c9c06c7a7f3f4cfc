// An axis: where a value lies in percent, and about `wanted` round ticks with their text.

import { number } from "../format.js";

export function scale(low, high, wanted, smallestGap = 0) {
  const size = Math.max(Math.abs(low), Math.abs(high));
  // Values that differ only by rounding are one value.
  if (high - low <= size * 1e-12) return { at: () => 50, ticks: [{ at: 50, text: number(low) }] };
  const rough = (high - low) / wanted;
  const power = 10 ** Math.floor(Math.log10(rough));
  const gap = Math.max(
    smallestGap,
    power * [1, 2, 5, 10].find((one) => one * power >= rough * 0.8),
  );
  const first = Math.ceil(low / gap);
  const digits = Math.floor(Math.log10(size)) - Math.floor(Math.log10(gap)) + 2;
  const { format } = new Intl.NumberFormat("en-US", {
    maximumSignificantDigits: Math.max(1, digits),
    notation: size >= 1e15 || size < 1e-3 ? "scientific" : size >= 1e4 ? "compact" : "standard",
  });
  const at = (value) => Math.max(0, Math.min(100, (100 * (value - low)) / (high - low)));
  const ticks = Array.from({ length: Math.floor(high / gap) - first + 1 }, (_, index) => {
    const value = (first + index) * gap;
    return { at: at(value), text: format(value) };
  });
  return { at, ticks };
}
