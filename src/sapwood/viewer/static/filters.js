// The episode browser's filters: their controls, and which files and episodes they let through.
"use strict";

const episodeFilters = (() => {
  const ONLY = {
    "": ["any", () => true],
    signal: ["with signal", (_, group) => hasSignal(group)],
    flat: ["without signal", (_, group) => lacksSignal(group)],
    unscored: ["with unscored", isUnscored],
    untrained: ["with untrained", (episode) => !episode.trained],
    tool_error: ["with a tool error", (episode) => toolErrors(episode) > 0],
  };
  const filter = (tag, key, properties) => control(tag, key, properties, ["open"]);
  const selects = { run: runSelect(), ...Object.fromEntries(["set", "stage", "part", "stop", "only", "order"].map((key) => [key, filter("select", key)])) };
  const bound = (key, placeholder) => filter("input", key, { type: "number", step: "any", placeholder, ariaLabel: key });
  const inputs = {
    from: bound("from", "from"), to: bound("to", "to"), least: bound("least", "min"), most: bound("most", "max"),
    text: filter("input", "text", { type: "search", placeholder: "task, prompt, reply or note" }),
  };
  const stageField = field("Stage", selects.stage);
  const bar = h("div.bar",
    field("Run", selects.run), stageField, field("From", selects.set), field("Steps", inputs.from, inputs.to),
    field("Reward", selects.part, inputs.least, inputs.most), field("Stop reason", selects.stop), field("Groups", selects.only),
    field("Text", inputs.text), field("Order", selects.order));

  const limit = (key, otherwise) => (view.get(key) === "" ? otherwise : Number(view.get(key)));
  // Changes whenever the search must start again.
  const identity = () => JSON.stringify([view.get("run", runs[0].name), ...EPISODE_FILTERS.map((key) => view.get(key))]);
  // What the server can rule files out by.
  const query = () => Object.fromEntries(["stop", "only", "part", "least", "most", "text"].map((key) => [key, view.get(key)]));

  function wantedFiles(run) {
    const [from, to, set, stage] = [limit("from", 0), limit("to", Infinity), view.get("set"), limit("stage")];
    const files = run.files.filter((file) => (file.set ?? "") === set && from <= file.step && file.step <= to && (stage ?? file.stage) === file.stage);
    return view.get("order") ? files : files.reverse();
  }

  function matcher() {
    const [least, most, part] = [limit("least", -Infinity), limit("most", Infinity), view.get("part")];
    const anyReward = least === -Infinity && most === Infinity && !part;
    // A reward of -0.30000000000000004 is shown as -0.3, and must be found as that.
    const isWithin = (value) => isNumber(value) && [value, rounded(value)].some((one) => least <= one && one <= most);
    const [stop, only, text] = [view.get("stop"), ONLY[selects.only.value][1], view.get("text").toLowerCase()];
    const holds = (value) => (typeof value === "object" ? Object.values(value ?? {}).some(holds) : String(value ?? "").toLowerCase().includes(text));
    const calls = (message) => (Array.isArray(message.tool_calls) ? message.tool_calls.map((call) => call?.function) : null);
    const said = (value) => (isMessage(value) ? [value.content, reasoningOf(value), calls(value)] : isMessages(value) ? value.map(said) : value);
    const texts = (episode) => [episode.notes, observationsOf(episode).map(said), (episode.turns ?? []).map((turn) => said(turn.action))];
    // "line 1" must not find the task of line 12.
    const isTask = (episode) => `${episode.task} `.toLowerCase().includes(/\d$/.test(text) ? `${text} ` : text);
    return (episode, group) =>
      (anyReward || isWithin(part ? episode.parts?.[part] : episode.reward)) &&
      (!stop || episode.stop === stop) &&
      only(episode, group) &&
      (!text || isTask(episode) || holds(texts(episode)));
  }

  // Sets the controls from the address, and returns the chosen run. What is being typed is kept unless `isNew`.
  function show(isNew) {
    const run = chooseRun(selects.run, runs);
    if (!run) return null;
    const offer = (key, first, values, label) => setOptions(selects[key], [["", first], ...unique([...values, view.get(key)]).filter(Boolean).map((value) => [value, label(value)])]);
    const columns = (prefix) => [...run.columns.keys()].filter((key) => key.startsWith(prefix)).map((key) => key.slice(prefix.length));
    offer("set", "training", run.files.map((file) => file.set), (set) => `evaluation: ${spaced(set)}`);
    offer("stage", "all", run.stages.map(({ index }) => String(index)), (index) => stageOf(run, { stage: Number(index) })?.name ?? index);
    offer("part", "total", [...columns("parts."), ...keysIn(run.evals, "parts")], (part) => `part: ${part}`);
    offer("stop", "any", ["stop", "length", "max_turns", "context", "tool_output", "error", ...columns("stops.")], spaced);
    setOptions(selects.only, Object.entries(ONLY).map(([key, [label]]) => [key, label]));
    setOptions(selects.order, [["", "newest first"], ["oldest", "oldest first"]]);
    stageField.hidden = !isStaged(run) && !view.get("stage");
    if (isNew) for (const [key, input] of Object.entries(inputs)) input.value = view.get(key);
    return run;
  }

  return { bar, identity, query, wantedFiles, matcher, show };
})();
