// Shows episodes side by side, with a prompt that they share only once.
"use strict";

const isMessage = (value) => isObject(value) && "role" in value;
const isMessages = (value) => Array.isArray(value) && value.every(isMessage);
const isToolError = (message) => message.role === "tool" && typeof message.content === "string" && message.content.startsWith("Error:");
const observationsOf = (episode) => [...(episode.turns ?? []).map((turn) => turn.observation), episode.last_observation];
// The first observation is the prompt, whose errors are not the model's doing.
const toolErrors = (episode) => observationsOf(episode).slice(1).filter(isMessages).flat().filter(isToolError).length;
const isGiven = (episode) => episode.turns?.length > 0 && episode.turns.every((turn) => turn.given) && !("branch_of" in episode);
// A row's own reply has no reward because none is asked for. A reward that failed leaves a note.
const isSupervised = (episode) => isGiven(episode) && !isNumber(episode.reward) && !Object.keys(episode.notes ?? {}).length;
const isUnscored = (episode) => !isNumber(episode.reward) && !isSupervised(episode);
const isPair = ({ file, episodes }) => !file.set && episodes.length === 2 && episodes.every((episode) => isGiven(episode) && isNumber(episode.reward) && !Object.keys(episode.parts ?? {}).length);
const groupRewards = ({ episodes }) => episodes.map((episode) => episode.reward).filter(isNumber);
const hasSignal = (group) => unique(groupRewards(group)).length > 1;
const hasTeacher = (episode) => episode.turns?.some((turn) => turn.teacher);
const lacksSignal = (group) => !hasSignal(group) && !group.episodes.every(isSupervised) && !group.episodes.some(hasTeacher);
const promptOf = (episodes) => episodes.find((episode) => episode.turns?.length)?.turns[0].observation;

const textBox = (text) => h("pre", text === "" ? h("em.muted", "empty") : h("span", visible(text)));
const block = (kind, label, text) => h(`div.block.${kind}`, h("div.label", visible(label)), textBox(text));

function observationBlocks(observation) {
  if (observation == null) return [];
  if (!isMessages(observation)) return [block("context", "observation", asText(observation, 1))];
  return observation.map((message) => {
    if (message.role !== "tool") return h("div.block.context", h("div.label", isolated(message.role)), messageBoxes(message));
    const [kind, label] = isToolError(message) ? ["tool.failed", "tool error"] : ["tool", "tool output"];
    return block(kind, message.name ? `${label} · ${message.name}` : label, asText(message.content ?? "", 1));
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

// The reply once more, shaded where a distillation's teacher disagreed, with the token that it would have taken.
function teacherMarks(pieces) {
  const mark = ([token, kl, choice]) => h("span.disagreed",
    { style: `--strength: ${Math.min(1, kl / 3).toFixed(2)}`, title: `KL divergence from the teacher: ${number(kl)}` },
    h("span", visible(asText(token))), choice !== token && h("sub", isolated(asText(choice).trim() || JSON.stringify(choice))));
  if (!pieces.some(Array.isArray)) return h("div.label", "the teacher agreed");
  return h("div.teacher", h("div.label", "where the teacher disagreed"), h("pre", pieces.map((piece) => (Array.isArray(piece) ? mark(piece) : h("span", visible(asText(piece)))))));
}

// A row's calls, and those that a family writes in channels of special tokens, are not in the content.
function withCalls(text, calls) {
  if (!Array.isArray(calls)) return text;
  const isInText = ({ name, arguments: given }) => [name, ...(isObject(given) ? Object.keys(given) : [])].every((word) => text.includes(word));
  const unseen = calls.filter((call) => call?.function?.name && !isInText(call.function));
  return [text, ...unseen.map((call) => asText(call.function))].filter(Boolean).join("\n");
}

const reasoningOf = (message) => [message.reasoning_content, message.thinking, message.reasoning].find((text) => typeof text === "string" && text);

// A sampled message's content holds its reasoning too, between marks such as <think> and </think>.
function withoutReasoning(content, reasoning) {
  const closed = /^\s*(?:<[^<>]+>|\[\/\w+\])\s*|^\s*$/;
  const opening = content.match(/^\s*(?:<[^<>]+>|\[\w+\])?\s*/)[0];
  const start = [opening, opening.match(/^\s*/)[0]].find((start) => content.startsWith(reasoning, start.length));
  const rest = start === undefined ? null : content.slice(start.length + reasoning.length);
  return rest !== null && closed.test(rest) ? rest.replace(closed, "") : content;
}

function messageBoxes(message) {
  const reasoning = reasoningOf(message);
  const content = asText(message.content ?? "", 1);
  return [
    reasoning && h("details.reasoning", { open: true }, h("summary", "reasoning"), textBox(reasoning)),
    textBox(withCalls(reasoning ? withoutReasoning(content, reasoning) : content, message.tool_calls)),
  ];
}

function actionBlock(episode, turn) {
  const logprobs = (turn.logprobs ?? []).filter(isNumber);
  const isShared = "branch_of" in episode && !logprobs.length;
  const isTrained = episode.trained && !isShared;
  const label = [
    isShared ? `shared with #${episode.branch_of}` : isTrained ? "trained" : "not trained",
    turn.given && ("branch_of" in episode ? "by the teacher" : "demonstrated"),
    logprobs.length && count(logprobs.length, isMessage(turn.action) ? "token" : "decision"),
    !turn.given && turn.versions?.length && `version ${unique(turn.versions).join(", ")}`,
    turn.reward && `turn reward ${number(turn.reward)}`,
  ];
  return h(`div.block.${isTrained ? "trained" : "sampled"}`,
    h("div.label", label.filter(Boolean).join(" · ")),
    isMessage(turn.action) ? messageBoxes(turn.action) : textBox(asText(turn.action, 1)),
    logprobs.length > 0 && !turn.given && surpriseStrip(logprobs),
    Array.isArray(turn.teacher) && teacherMarks(turn.teacher),
    turn.fill && fillOrder(turn.fill),
    turn.verdict && verdictLine(turn.verdict));
}

function verdictLine({ good, reason, ...tests }) {
  const findings = Object.entries(tests).filter(([, passed]) => passed != null).map(([name, passed]) => `${passed ? "" : "not "}${name}`);
  const word = good == null ? h("b.warn", "unjudged") : h(`b.advantage${tone(good ? 1 : -1)}`, good ? "good" : "bad");
  return h("div.verdict", word, ` · ${findings.join(", ")} · `, isolated(reason));
}

// An episode of numbers is recorded as series, with no turns.
function traceTable({ loss, actions }) {
  const names = Object.keys(actions);
  const rows = loss.map((value, step) => [String(step), ...names.map((name) => number(actions[name][step - 1])), number(value)]);
  return h("div.trace.scroll", table(["step", ...names.map(spaced), "loss"], rows));
}

function outcome(group, episode) {
  if (isSupervised(episode)) return h("b", "supervised");
  if (isPair(group)) return h("b", episode.reward ? "chosen" : "rejected");
  if (!isNumber(episode.reward)) return h("b.warn", "unscored");
  const { measure } = stageOf(group.run, group.file);
  return [
    h("span", `${group.file.set && measure !== "reward" ? MEASURES[measure] : "reward"} `, h("b.reward", number(episode.reward))),
    isNumber(episode.advantage) && h("span", "advantage ", h(`b.advantage${tone(episode.advantage)}`, signed(episode.advantage))),
  ];
}

// An outside agent's turns form a tree. A branch is a run of turns, each of which continues the one before.
function branchesOf(turns) {
  const branches = [];
  turns.forEach((turn, index) => {
    const parent = "continues" in turn ? turn.continues : index - 1;
    const branch = !turn.branched_because && branches.find((indices) => indices.at(-1) === parent);
    if (branch) branch.push(index);
    else branches.push([index]);
  });
  return branches;
}

function branchHeading(turns, indices, number) {
  const { continues, branched_because: cause } = turns[indices[0]];
  const origin = isNumber(continues) ? `continues from call ${continues + 1}` : indices[0] > 0 && "starts afresh";
  const calls = `${indices.length > 1 ? "calls" : "call"} ${indices.map((index) => index + 1).join(", ")}`;
  return h("div.branch-heading", h("b", `Branch ${number}`), isolated(["", calls, origin, cause].filter((part, at) => part || !at).join(" · ")));
}

function turnBlocks(episode, promptIsShared) {
  const turns = episode.turns ?? [];
  const blocksOf = (index) => [(index > 0 || !promptIsShared) && observationBlocks(turns[index].observation), actionBlock(episode, turns[index])];
  const branches = branchesOf(turns);
  if (branches.length < 2) return turns.map((_, index) => blocksOf(index));
  return branches.map((indices, at) => h("section.branch", branchHeading(turns, indices, at + 1), indices.map(blocksOf)));
}

function episodeCard(group, episode, { promptIsShared, dim }) {
  const findPart = (part) => () => showEpisodes(group.run, { set: group.file.set ?? "", part });
  const parts = Object.entries(episode.parts ?? {}).map(([name, value]) =>
    h("button.chip.part", { onclick: findPart(name), title: "Find the episodes with this part" }, isolated(name), " ", h("b", number(value))));
  const pin = h("button.link.last.pin", { onclick: () => togglePin(group, episode), title: "Put it beside another episode" });
  pin.dataset.pin = pinOf(group, episode);
  const head = h("div.head",
    h("span.muted", `#${episode.attempt}${"branch_of" in episode ? `, a branch of #${episode.branch_of}` : ""}`), outcome(group, episode), labelPin(pin));
  const stop = h(episode.stop === "stop" ? "span.chip.muted" : "span.chip.warn", { title: "Why it ended" }, spaced(episode.stop));
  const errors = toolErrors(episode) > 0 && h("span.chip.bad", count(toolErrors(episode), "tool error"));
  const turns = turnBlocks(episode, promptIsShared);
  const answer = "agent_answer" in episode && block("context", "the agent's answer", asText(episode.agent_answer));
  const notes = Object.entries(episode.notes ?? {}).map(([name, note]) => block("note", `note · ${name}`, asText(note)));
  const body = h("div.body", turns.length || !episode.trace?.loss ? turns : traceTable(episode.trace), observationBlocks(episode.last_observation), answer, notes);
  return h(`article.attempt${dim ? ".dim" : ""}`, head, h("div.chips", parts, stop, errors), body);
}

const sharePrompt = (episodes) => unique(episodes.filter((episode) => episode.turns?.length).map((episode) => asText(episode.turns[0].observation))).length === 1;
const bestFirst = (episodes) => episodes.toSorted((a, b) => (b.reward ?? -Infinity) - (a.reward ?? -Infinity) || a.attempt - b.attempt);

// The prompt, if the episodes share it, and the reference answer, if they share that.
function promptView(episodes) {
  const prompt = sharePrompt(episodes) ? observationBlocks(promptOf(episodes)) : [];
  const earlier = prompt.length > 1 && h("details", h("summary", count(prompt.length - 1, "earlier message")), prompt.slice(0, -1));
  const hasAnswer = episodes[0].answer != null && unique(episodes.map(({ answer }) => asText(answer))).length === 1;
  return h("div.prompt", h("div", earlier, prompt.slice(-1)), hasAnswer && block("reference", "reference", asText(episodes[0].answer, 1)));
}

function groupView(group, matches) {
  const { run, file, episodes } = group;
  const { task } = episodes[0];
  const follow = () => showEpisodes(run, { set: file.set ?? "", text: task });
  const promptIsShared = sharePrompt(episodes);
  return [
    h("div.head",
      h("h3", `Step ${file.step}, group ${group.id}`),
      isStaged(run) && h("span.chip.stage", isolated(stageOf(run, file).name)),
      h("button.link", { onclick: follow, title: "Find this task at every step" }, isolated(task)),
      !file.set && episodes.length > 1 && lacksSignal(group) && h("span.chip.warn", "no signal"),
      file.set && h("button.link.last", { onclick: () => showBeforeAndAfter(group) }, "Before and after")),
    promptView(episodes),
    h("div.attempts", bestFirst(episodes).map((episode) => episodeCard(group, episode, { promptIsShared, dim: !matches(episode) }))),
  ];
}

// A column for each {title, group, episodes}.
function sideBySide(columns) {
  const all = columns.flatMap(({ episodes }) => episodes);
  const promptIsShared = sharePrompt(all);
  const column = ({ title, group, episodes }) => h("div.column", h("div.head", title), bestFirst(episodes).map((episode) => episodeCard(group, episode, { promptIsShared })));
  return [all.length > 0 && promptView(all), h("div.columns", columns.map(column))];
}
