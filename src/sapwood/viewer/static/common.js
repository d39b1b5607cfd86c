// What every panel shares: the runs, their colours, and safe ways to build the page.
"use strict";

const runs = [];
// Each is {id, title, element, show()}. `show` is called whenever the data or the view has changed.
// One that suits only some runs also has `offered()`.
const panels = [];

const darkScheme = matchMedia("(prefers-color-scheme: dark)");
const LIGHT_COLORS = ["#2f8f5b", "#3b7dd8", "#d9822b", "#a05bc8", "#d14b63", "#1a9fae", "#9a8a22", "#7c8794"];
const DARK_COLORS = ["#5cc48c", "#7db0f5", "#f0a558", "#cf9ef0", "#f794a5", "#4fc8d6", "#c9ba4e", "#aab4c0"];
const color = (index) => (darkScheme.matches ? DARK_COLORS : LIGHT_COLORS)[index % LIGHT_COLORS.length];

// Plotly is slow to start, so only a panel that draws a chart asks for it.
let plotlyLoading;
const loadPlotly = () => (plotlyLoading ??= new Promise((onload, onerror) => {
  const { nonce, dataset } = document.getElementById("plotly");
  document.head.append(h("script", { nonce, src: dataset.src, onload, onerror }));
}));

// Plotly reads tags in names, links included.
const plainText = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
const cssColor = (name) => getComputedStyle(document.body).getPropertyValue(name);
const plotStyle = () => ({
  margin: { l: 52, r: 18, t: 6, b: 26 },
  paper_bgcolor: "transparent",
  plot_bgcolor: "transparent",
  font: { color: cssColor("--muted"), size: 11, family: "system-ui, sans-serif" },
  hovermode: "x unified",
  hoverlabel: { bgcolor: cssColor("--card"), bordercolor: cssColor("--line"), font: { color: cssColor("--text") }, namelength: 40 },
  showlegend: false,
});

// h("div.card", {title: "..."}, children). Strings become text nodes: nothing here ever parses HTML.
function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  if (children[0]?.constructor === Object) Object.assign(element, children.shift());
  return fill(element, children);
}

function fill(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter((child) => child != null && child !== false));
  return element;
}

const isNumber = (value) => typeof value === "number" && Number.isFinite(value);
const isObject = (value) => value !== null && typeof value === "object" && !Array.isArray(value);
const asText = (value, indent) => (typeof value === "string" ? value : JSON.stringify(value ?? null, null, indent));
const sum = (values) => values.reduce((total, value) => total + value, 0);
const mean = (values) => (values.length ? sum(values) / values.length : null);
const unique = (values) => [...new Set(values)];
const spaced = (name) => String(name).replaceAll("_", " ");
const capital = (text) => text[0].toUpperCase() + text.slice(1);
const count = (amount, noun) => `${number(amount)} ${noun}${amount === 1 ? "" : "s"}`;

function number(value) {
  if (!isNumber(value)) return "–";
  if (Number.isInteger(value) || Math.abs(value) >= 1000) return String(Math.round(value)).replace(/\B(?=(\d{3})+$)/g, ",");
  return Math.abs(value) < 0.001 ? value.toExponential(1) : String(Number(value.toPrecision(3)));
}

// The number that a reader sees.
const rounded = (value) => Number(number(value).replaceAll(",", ""));
const signed = (value) => (value > 0 ? "+" : "") + number(value);
const tone = (value) => (value > 0 ? ".good" : value < 0 ? ".bad" : "");

function duration(seconds) {
  if (seconds > 0 && seconds < 1) return "< 1 s";
  if (seconds < 100) return `${Math.round(seconds)} s`;
  return seconds < 6000 ? `${Math.round(seconds / 60)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

// Calls visit("a.b", value) for each leaf of nested objects.
function leaves(object, visit, prefix = "") {
  for (const key in object) {
    if (isObject(object[key])) leaves(object[key], visit, `${prefix}${key}.`);
    else visit(prefix + key, object[key]);
  }
}

const dot = (background) => h("span.dot", { style: `background: ${background}` });
const runLabel = (run) => h("span.name", dot(color(run.index)), isolated(run.name));
const meter = (share) => h("span.meter", h("span", { style: `width: ${Math.min(100, 100 * share)}%` }));
const field = (label, ...controls) => h("label.field", h("span", label), h("span.controls", controls));

function table(head, rows) {
  const row = (cells, tag) => h("tr", cells.map((cell) => h(tag, [cell])));
  return h("table", h("thead", row(head, "th")), h("tbody", rows.map((cells) => row(cells, "td"))));
}

// The key handler of a list of buttons.
function moveWithArrows(event) {
  const next = { ArrowDown: event.target.nextSibling, ArrowUp: event.target.previousSibling }[event.key];
  if (!next) return;
  event.preventDefault();
  next.focus();
  next.click();
}

// Returns a function that fills the element with build() only if `key` has changed since its last call, so
// that polling does not fold up, scroll back or deselect what is being read.
function filler(element) {
  let last;
  return (key, build) => {
    if (JSON.stringify(key) !== last) fill(element, build());
    last = JSON.stringify(key);
  };
}

// Control and direction characters would hide or reorder what the model wrote. A browser draws nothing for a
// carriage return, so one that does not end a line is spelt out, and starts a new line as in a terminal.
const visible = (text) => text
  .replaceAll("\r\n", "\n")
  .replaceAll("\r", "\\r\n")
  .replace(/[\x00-\x08\x0b\x0c\x0e-\x1f\x7f\u202a-\u202e\u2066-\u2069]/g, (code) => `\\u${code.charCodeAt(0).toString(16).padStart(4, "0")}`);
// A name from the records, which cannot reorder the numbers beside it even if it runs right to left.
const isolated = (name) => h("bdi", visible(asText(name)));

const MEASURES = { reward: "score", logprob: "log-probability", margin: "preference margin", teacher: "negative KL to the teacher" };
const isStaged = (run) => run.stages.length > 1;
const stageOf = (run, record) => run.stages.find(({ index }) => index === (record.stage ?? 0));
const setTitle = (set, measure) => (set === "held_out" ? `Held-out ${MEASURES[measure]}` : `${capital(MEASURES[measure])} on ${set}`);
const stageTitle = ({ name, algorithm }) => (algorithm && algorithm !== name ? `${name} (${asText(algorithm)})` : name);
// "step 20", or "step 20 of warm" where two stages may share that step.
const stepTitle = (run, record) => `step ${record.step}${isStaged(run) ? ` of ${stageOf(run, record).name}` : ""}`;
