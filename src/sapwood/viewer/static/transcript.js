// Shows one group: its prompt once, then its rollouts side by side.
"use strict";

const isMessage = (value) => isObject(value) && "role" in value;
const isMessages = (value) => Array.isArray(value) && value.every(isMessage);
// Control and direction characters would hide or reorder what the model wrote.
const visible = (text) =>
  text.replace(/[\x00-\x08\x0b\x0c\x0e-\x1f\x7f\u202a-\u202e\u2066-\u2069]/g, (code) => `\\u${code.charCodeAt(0).toString(16).padStart(4, "0")}`);

function block(kind, label, text, ...more) {
  const body = text === "" ? h("em.muted", "empty") : h("span", visible(text));
  return h(`div.block.${kind}`, h("div.label", label), h("pre", body), more);
}

function observationBlocks(observation) {
  if (observation == null) return [];
  if (!isMessages(observation)) return [block("context", "observation", asText(observation, 1))];
  return observation.map((message) => {
    const text = asText(message.content ?? message.tool_calls ?? "", 1);
    if (message.role !== "tool") return block("context", asText(message.role), text);
    return block("tool", message.name ? `tool output · ${message.name}` : "tool output", text);
  });
}

// A stripe for each decision, in order: the darker, the less likely the sampler found it.
function surpriseStrip(logprobs) {
  const width = Math.ceil(logprobs.length / 200);
  const stripes = [];
  for (let start = 0; start < logprobs.length; start += width) {
    const chance = Math.exp(Math.min(0, ...logprobs.slice(start, start + width)));
    const [from, to] = [start, start + width].map((index) => (100 * index) / logprobs.length);
    stripes.push(`rgb(var(--ink) / ${(0.06 + 0.8 * (1 - chance)).toFixed(2)}) ${from}% ${to}%`);
  }
  const title = `Each token in order; darker is less likely. Mean log-probability ${number(mean(logprobs))}`;
  return h("div.strip", { title, style: `background: linear-gradient(to right, ${stripes})` });
}

// Each token of a diffusion policy's reply, with the step that filled it in. The slider replays the steps.
function fillOrder({ tokens, steps }) {
  const last = Math.max(...steps);
  const chips = tokens.map((token, at) =>
    h("span.filled", { style: `--late: ${steps[at] / Math.max(1, last)}` }, h("span", visible(asText(token))), h("sub", String(steps[at] + 1))));
  const label = h("span.muted", `all ${last + 1} steps`);
  const oninput = ({ target }) => {
    chips.forEach((chip, at) => chip.classList.toggle("masked", steps[at] >= target.valueAsNumber));
    label.textContent = `after step ${target.value}`;
  };
  const slider = h("input", { type: "range", min: 0, max: last + 1, value: last + 1, oninput, ariaLabel: "Steps shown" });
  return h("div.fill", h("div.tokens", chips), h("label", slider, label));
}

// Where a family writes its calls in channels of special tokens, the content does not show them.
function replyText({ content, tool_calls: calls }) {
  const text = content ?? "";
  if (typeof text !== "string" || !Array.isArray(calls)) return text;
  const unseen = calls.filter((call) => call?.function?.name && !text.includes(call.function.name));
  return [text, ...unseen.map((call) => asText(call.function))].filter(Boolean).join("\n");
}

function actionBlock(episode, turn) {
  const logprobs = (turn.logprobs ?? []).filter(isNumber);
  const isShared = "branch_of" in episode && !logprobs.length;
  const isTrained = episode.trained && !isShared;
  const label = [
    isShared ? `shared with #${episode.branch_of}` : isTrained ? "trained" : "not trained",
    turn.given && ("branch_of" in episode ? "by the teacher" : "demonstrated"),
    logprobs.length && count(logprobs.length, isMessage(turn.action) ? "token" : "decision"),
    turn.versions?.length && `version ${unique(turn.versions).join(", ")}`,
    turn.reward && `turn reward ${number(turn.reward)}`,
  ];
  const text = asText(isMessage(turn.action) ? replyText(turn.action) : turn.action, 1);
  const strip = logprobs.length > 0 && !turn.given && surpriseStrip(logprobs);
  return block(isTrained ? "trained" : "sampled", label.filter(Boolean).join(" · "), text, strip, turn.fill && fillOrder(turn.fill), turn.verdict && verdictLine(turn.verdict));
}

function verdictLine({ good, reason, ...tests }) {
  const findings = Object.entries(tests).filter(([, passed]) => passed != null).map(([name, passed]) => `${passed ? "" : "not "}${name}`);
  const word = good == null ? h("b.warn", "unjudged") : h(`b.advantage${tone(good ? 1 : -1)}`, good ? "good" : "bad");
  return h("div.verdict", word, ` · ${findings.join(", ")} · `, h("span", visible(asText(reason))));
}

// An episode of numbers is recorded as series, with no turns.
function traceTable({ loss, actions }) {
  const names = Object.keys(actions);
  const rows = loss.map((value, step) => [String(step), ...names.map((name) => number(actions[name][step - 1])), number(value)]);
  return h("div.trace.scroll", table(["step", ...names.map(spaced), "loss"], rows));
}

function attemptCard(episode, promptIsShared, matches) {
  const parts = Object.entries(episode.parts ?? {}).map(([name, value]) => h("span.chip", `${name} `, h("b", number(value))));
  const head = h("div.head",
    h("span.muted", `#${episode.attempt}${"branch_of" in episode ? `, a branch of #${episode.branch_of}` : ""}`),
    isNumber(episode.reward) ? h("span", "reward ", h("b.reward", number(episode.reward))) : h("b.warn", "unscored"),
    isNumber(episode.advantage) && h("span", "advantage ", h(`b.advantage${tone(episode.advantage)}`, signed(episode.advantage))));
  const stop = h(episode.stop === "stop" ? "span.chip.muted" : "span.chip.warn", { title: "Why it ended" }, spaced(episode.stop));
  const turns = (episode.turns ?? []).map((turn, index) => [
    (index > 0 || !promptIsShared) && observationBlocks(turn.observation),
    actionBlock(episode, turn),
  ]);
  const notes = Object.entries(episode.notes ?? {}).map(([name, note]) => block("note", `note · ${name}`, asText(note)));
  const body = h("div.body", turns.length || !episode.trace?.loss ? turns : traceTable(episode.trace), observationBlocks(episode.last_observation), notes);
  return h(`article.attempt${matches ? "" : ".dim"}`, head, h("div.chips", parts, stop), body);
}

const groupRewards = (group) => group.map((episode) => episode.reward).filter(isNumber);
const hasSignal = (group) => unique(groupRewards(group)).length > 1;
const promptOf = (group) => group.find((episode) => episode.turns?.length)?.turns[0].observation;

function groupView(group, matches) {
  const [first] = group;
  const prompts = unique(group.filter((episode) => episode.turns?.length).map((episode) => asText(episode.turns[0].observation)));
  const prompt = prompts.length === 1 ? observationBlocks(promptOf(group)) : [];
  const earlier = prompt.length > 1 && h("details", h("summary", count(prompt.length - 1, "earlier message")), prompt.slice(0, -1));
  const follow = () => view.set({ text: first.task, from: "", to: "", least: "", most: "", stop: "", only: "" });
  const ranked = [...group].sort((a, b) => (b.reward ?? -Infinity) - (a.reward ?? -Infinity) || a.attempt - b.attempt);
  return [
    h("div.head",
      h("h3", `Step ${first.step}, group ${first.group}`),
      h("button.link", { onclick: follow, title: "Find this task at every step" }, asText(first.task)),
      group.length > 1 && !hasSignal(group) && h("span.chip.warn", "no signal")),
    h("div.prompt", h("div", earlier, prompt.slice(-1)), first.answer != null && block("reference", "reference", asText(first.answer, 1))),
    h("div.attempts", ranked.map((episode) => attemptCard(episode, prompts.length === 1, matches(episode)))),
  ];
}
