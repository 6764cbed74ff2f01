const UNKNOWN = "–";
const whole = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const short = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

export const count = (number) => (number == null ? UNKNOWN : whole.format(number));
export const compact = (number) => short.format(number);
export const rate = (number) => (number > 0 && number < 9.95 ? number.toFixed(1) : count(number));
export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
export const sum = (rows, field) => rows.reduce((total, row) => total + (row[field] ?? 0), 0);

export function duration(seconds) {
  if (seconds == null) return UNKNOWN;
  const s = Math.max(Math.ceil(seconds), 0);
  if (s < 120) return `${s} s`;
  if (s < 7200) return `${Math.floor(s / 60)} min`;
  return s < 172_800 ? `${Math.floor(s / 3600)} h` : `${Math.floor(s / 86_400)} days`;
}

export const since = (epochMs) => duration((Date.now() - epochMs) / 1000);
