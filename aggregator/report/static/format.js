// Numbers and names as text.

export function number(value) {
  if (value === null || value === undefined) return "null";
  if (Number.isInteger(value)) return value.toLocaleString("en-US");
  return Math.abs(value) >= 1000 ? Math.round(value).toLocaleString("en-US") : value.toPrecision(4);
}

export const seriesOf = (one) => `${one.run} / ${one.name}`;
export const labelOf = (one) => `${seriesOf(one)}, step ${one.step}`;
export const rangeOf = ([low, high]) => `${number(low)} to ${number(high)}`;
