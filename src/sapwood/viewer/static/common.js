// What every panel shares: the runs, the view's settings, and safe ways to build the page.
"use strict";

const runs = [];
// Each is {id, title, element, show()}. `show` is called whenever the data or the view has changed.
// One that suits only some runs also has `offered()`.
const panels = [];

const COLORS = ["#2f8f5b", "#3b7dd8", "#d9822b", "#a05bc8", "#d14b63", "#1a9fae", "#9a8a22", "#7c8794"];
const color = (index) => COLORS[index % COLORS.length];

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

// The view lives in the address, so that a link or a reload shows the same thing.
const view = {
  get: (key, otherwise = "") => new URLSearchParams(location.hash.slice(1)).get(key) ?? otherwise,
  set(changes) {
    const values = new URLSearchParams(location.hash.slice(1));
    for (const [key, value] of Object.entries(changes)) value === "" ? values.delete(key) : values.set(key, value);
    location.hash = values.toString();
  },
};

const hiddenRuns = () => view.get("hide").split(",").filter(Boolean).map(Number);
const shownRuns = () => runs.filter((run) => !hiddenRuns().includes(run.index));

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
const count = (amount, noun) => `${number(amount)} ${noun}${amount === 1 ? "" : "s"}`;

function number(value) {
  if (!isNumber(value)) return "–";
  if (Number.isInteger(value) || Math.abs(value) >= 1000) return String(Math.round(value)).replace(/\B(?=(\d{3})+$)/g, ",");
  return Math.abs(value) < 0.001 ? value.toExponential(1) : String(Number(value.toPrecision(3)));
}

const signed = (value) => (value > 0 ? "+" : "") + number(value);
const tone = (value) => (value > 0 ? ".good" : value < 0 ? ".bad" : "");

function duration(seconds) {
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
const runLabel = (run) => h("span.name", dot(color(run.index)), run.name);
const meter = (share) => h("span.meter", h("span", { style: `width: ${Math.min(100, 100 * share)}%` }));
const field = (label, ...controls) => h("label.field", h("span", label), h("span.controls", controls));

function table(head, rows) {
  const row = (cells, tag) => h("tr", cells.map((cell) => h(tag, [cell])));
  return h("table", h("thead", row(head, "th")), h("tbody", rows.map((cells) => row(cells, "td"))));
}

// A control that is tied to one key of the view.
function control(tag, key, properties = {}) {
  const element = h(tag, { name: key, ...properties });
  const ticked = () => (element.checked ? "1" : "");
  element.onchange = () => view.set({ [key]: element.type === "checkbox" ? ticked() : element.value });
  return element;
}

// Gives a select its [value, label] options, and leaves it alone if it has them: it may be open.
function setOptions(select, options) {
  const wanted = JSON.stringify(options);
  if (select.dataset.options !== wanted) fill(select, options.map(([value, label]) => h("option", { value }, label)));
  select.dataset.options = wanted;
  select.value = view.get(select.name);
  if (select.selectedIndex < 0) select.selectedIndex = 0;
}

function showEpisodes(run, step, set = "") {
  const cleared = { least: "", most: "", stop: "", only: "", text: "", order: "" };
  view.set({ tab: "episodes", run: run.index, set, from: step, to: step, ...cleared });
}
