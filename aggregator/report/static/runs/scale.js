// An axis: where a value lies in percent, and about `wanted` round ticks with their text.

export function scale(least, most, wanted, smallestGap = 0) {
  // Values that differ only by rounding are one value.
  const size = Math.max(Math.abs(least), Math.abs(most));
  const margin = most - least <= size * 1e-12 ? smallestGap || size / 10 || 1 : 0;
  const [low, high] = [least - margin, most + margin];
  const rough = (high - low) / wanted;
  const power = 10 ** Math.floor(Math.log10(rough));
  const gap = Math.max(
    smallestGap,
    power * [1, 2, 5, 10].find((one) => one * power >= rough * 0.8),
  );
  const first = Math.ceil(low / gap);
  const digits = Math.floor(Math.log10(size || 1)) - Math.floor(Math.log10(gap)) + 2;
  const { format } = new Intl.NumberFormat("en-US", {
    maximumSignificantDigits: Math.max(1, digits),
    notation:
      size >= 1e15 || (size > 0 && size < 1e-3)
        ? "scientific"
        : size >= 1e4
          ? "compact"
          : "standard",
  });
  const at = (value) => Math.max(0, Math.min(100, (100 * (value - low)) / (high - low)));
  const ticks = Array.from({ length: Math.floor(high / gap) - first + 1 }, (_, index) => {
    const value = (first + index) * gap;
    return { at: at(value), text: format(value) };
  });
  return { at, ticks };
}
