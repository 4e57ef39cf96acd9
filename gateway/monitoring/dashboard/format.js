// Figures as text. One that is not known yet is a dash.

const TIME_UNITS = [
  [1, "s"],
  [60, "min"],
  [3600, "h"],
];

const known = (format) => (value) => (Number.isFinite(value) ? format(value) : "–");

export const count = known((value) => Math.round(value).toLocaleString("en-US"));
export const figure = known((value) => (value >= 100 ? count(value) : `${+value.toPrecision(3)}`));
export const speed = known((value) => (value >= 100 ? count(value) : value.toFixed(1)));
export const percent = known((share) => `${Math.round(100 * share)}%`);
export const duration = known((ms) => (ms < 1000 ? `${figure(ms)} ms` : `${figure(ms / 1000)} s`));

export function ago(seconds) {
  const [size, unit] = TIME_UNITS.findLast(([size]) => size <= Math.max(1, seconds));
  return `${Math.floor(seconds / size)} ${unit} ago`;
}

export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
export const layers = ({ first_layer, end_layer }) =>
  [...new Set([first_layer, end_layer - 1])].join("–");

export function change(value, base) {
  const points = Math.round(100 * (value / base - 1));
  return `${points < 0 ? "−" : "+"}${Math.abs(points)}%`;
}
