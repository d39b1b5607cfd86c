// The view lives in the address, so that a link or a reload shows the same thing. It names runs and files,
// never their positions, which change with the command line and as a run goes on.
"use strict";

// Parsed once for each address, since the curves ask about it for every step.
let lastParsed = {};
function parsedAddress() {
  if (lastParsed.hash !== location.hash) lastParsed = { hash: location.hash, values: new URLSearchParams(location.hash.slice(1)) };
  return lastParsed.values;
}

const view = {
  get: (key, otherwise = "") => parsedAddress().get(key) ?? otherwise,
  // A list is written as its key several times.
  list: (key) => parsedAddress().getAll(key),
  with(changes) {
    const values = new URLSearchParams(location.hash.slice(1));
    for (const [key, value] of Object.entries(changes)) {
      values.delete(key);
      for (const item of [value].flat()) if (item !== "") values.append(key, item);
    }
    return `#${values}`;
  },
  set: (changes) => void (location.hash = view.with(changes)),
  // For what is already on the screen: this redraws nothing, and adds no entry to the history.
  note: (changes) => history.replaceState(null, "", view.with(changes)),
  toggle(key, item) {
    const items = view.list(key);
    view.set({ [key]: items.includes(item) ? items.filter((other) => other !== item) : [...items, item] });
  },
};

const runNamed = (name) => runs.find((run) => run.name === name);
const shownRuns = () => runs.filter((run) => !view.list("hide").includes(run.name));

// A control that is tied to one key of the view. A change of it also clears the keys in `clears`.
function control(tag, key, properties = {}, clears = []) {
  const element = h(tag, { name: key, ...properties });
  const value = () => (element.type === "checkbox" ? (element.checked ? "1" : "") : element.value);
  element.onchange = () => view.set({ [key]: value(), ...cleared(clears) });
  return element;
}

const cleared = (keys) => Object.fromEntries(keys.map((key) => [key, ""]));

// Gives a select its [value, label] options, and leaves it alone if it has them: it may be open.
function setOptions(select, options, otherwise) {
  const wanted = JSON.stringify(options);
  if (select.dataset.options !== wanted) fill(select, options.map(([value, label]) => h("option", { value }, visible(label))));
  select.dataset.options = wanted;
  select.value = view.get(select.name, otherwise);
  if (select.selectedIndex < 0) select.value = otherwise;
  if (select.selectedIndex < 0) select.selectedIndex = 0;
}

// The panels that show one run share the key `run`. These keys point into that run.
const KEYS_WITHIN_A_RUN = ["open", "stage", "before", "after", "changed", "evaluation", "task"];
const runSelect = () => control("select", "run", {}, KEYS_WITHIN_A_RUN);
const switchTo = (run) => ({ run: run.name, ...(view.get("run") !== run.name && cleared(KEYS_WITHIN_A_RUN)) });

// Returns the run that the address names. If it is not among `offered`, no other is shown in its place.
function chooseRun(select, offered) {
  const names = offered.map(({ name }) => name);
  const absent = [view.get("run")].filter((name) => name && !names.includes(name));
  setOptions(select, [...names, ...absent].map((name) => [name, name]));
  return offered.find(({ name }) => name === select.value);
}

const absentRun = () => `The address names the run ${view.get("run")}, which is not on this page. Choose another.`;

const EPISODE_FILTERS = ["set", "stage", "from", "to", "part", "least", "most", "stop", "only", "text", "order"];

function showEpisodes(run, filters) {
  view.set({ tab: "episodes", ...switchTo(run), ...cleared([...EPISODE_FILTERS, "open"]), ...filters, ...(!isStaged(run) && { stage: "" }) });
}

// A group is named "file/group" within its run, and an episode "run/file/group/rollout".
const groupAddress = (group) => `${group.file.name}/${group.id}`;
const pinOf = (group, episode) => `${group.run.name}/${groupAddress(group)}/${episode.attempt}`;
