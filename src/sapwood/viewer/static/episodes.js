// The episode browser. It reads one step's file after another, until it has a page of matching groups.
// Under a filter, the server first rules out the files that cannot match.
"use strict";

(() => {
  const PAGE = 50;
  const MOST_FILES_AT_ONCE = 12;
  const MOST_FILES_SIEVED_AT_ONCE = 1024;
  const ONLY = {
    "": ["any", () => true],
    signal: ["with signal", (_, group) => hasSignal(group)],
    flat: ["without signal", (_, group) => !hasSignal(group)],
    unscored: ["with unscored", (episode) => !isNumber(episode.reward)],
    untrained: ["with untrained", (episode) => !episode.trained],
  };
  const selects = Object.fromEntries(["run", "set", "stop", "only", "order"].map((key) => [key, control("select", key)]));
  const bound = (key, placeholder) => control("input", key, { type: "number", step: "any", placeholder, ariaLabel: key });
  const inputs = {
    from: bound("from", "from"), to: bound("to", "to"), least: bound("least", "min"), most: bound("most", "max"),
    text: control("input", "text", { type: "search", placeholder: "task, prompt, reply or note" }),
  };
  const list = h("div.list");
  const status = h("div.status.muted", { role: "status" });
  const detail = h("div.detail.card");
  const newer = h("button.newer", { hidden: true, onclick: () => start() }, "The run has changed: show the newest");
  const bar = h("div.bar",
    field("Run", selects.run), field("From", selects.set), field("Steps", inputs.from, inputs.to),
    field("Reward", inputs.least, inputs.most), field("Stop reason", selects.stop), field("Groups", selects.only),
    field("Text", inputs.text), field("Order", selects.order));
  let search = null;

  const currentRun = () => runs[selects.run.value];
  const limit = (key, otherwise) => (view.get(key) === "" ? otherwise : Number(view.get(key)));
  const filters = () => JSON.stringify([...Object.values(selects).map(({ value }) => value), ...Object.keys(inputs).map((key) => view.get(key))]);

  function wantedFiles() {
    const [from, to] = [limit("from", 0), limit("to", Infinity)];
    const files = currentRun().files.filter(({ set, step }) => (set ?? "") === selects.set.value && from <= step && step <= to);
    return selects.order.value ? files : files.reverse();
  }

  function matcher() {
    const [least, most] = [limit("least", -Infinity), limit("most", Infinity)];
    const anyReward = least === -Infinity && most === Infinity;
    const [stop, only, text] = [selects.stop.value, ONLY[selects.only.value][1], view.get("text").toLowerCase()];
    const holds = (value) => (typeof value === "object" ? Object.values(value ?? {}).some(holds) : String(value).toLowerCase().includes(text));
    const said = (value) => (isMessage(value) ? value.content : isMessages(value) ? value.map(said) : value);
    const texts = (episode) => [episode.notes, said(episode.last_observation), (episode.turns ?? []).map((turn) => [said(turn.observation), said(turn.action)])];
    // "line 1" must not find the task of line 12.
    const isTask = (episode) => `${episode.task} `.toLowerCase().includes(/\d$/.test(text) ? `${text} ` : text);
    return (episode, group) =>
      (anyReward || (isNumber(episode.reward) && least <= episode.reward && episode.reward <= most)) &&
      (!stop || episode.stop === stop) &&
      only(episode, group) &&
      (!text || isTask(episode) || holds(texts(episode)));
  }

  function row(group, matches) {
    const prompt = promptOf(group);
    const preview = asText(isMessages(prompt) ? prompt.at(-1)?.content ?? "" : prompt ?? group[0].task).slice(0, 200);
    const pip = ({ reward, advantage }) => h(`span.pip${isNumber(reward) ? tone(advantage) : ".warn"}`, { title: isNumber(reward) ? number(reward) : "unscored" });
    const element = h("button.row",
      h("span.head", h("b", `Step ${group[0].step}`), h("span.pips", group.slice(0, 16).map(pip)), h("span.last", { title: "Mean reward" }, number(mean(groupRewards(group))))),
      h("span.preview.muted", visible(preview)));
    element.onclick = () => {
      list.querySelector(".on")?.classList.remove("on");
      element.classList.add("on");
      fill(detail, groupView(group, (episode) => matches(episode, group)));
    };
    return element;
  }

  // Moves the next stretch of files to the queue, less those that cannot match. Each stretch is longer.
  async function loadMatches(mine) {
    const files = mine.files.slice(mine.sieved, mine.sieved + Math.min(16 + 3 * mine.sieved, MOST_FILES_SIEVED_AT_ONCE));
    const [from, to] = [files[0].step, files.at(-1).step].sort((a, b) => a - b);
    const asked = Object.values(mine.query).some(Boolean) && source.search(mine.run.index, { ...mine.query, set: files[0].set ?? "", from, to });
    const kept = asked && (await asked.catch(() => null)); // without an answer, all are read
    mine.queue.push(...files.filter(({ name }) => !kept || kept.includes(name)));
    mine.sieved += files.length;
  }

  async function more(mine) {
    const goal = list.children.length + PAGE;
    const read = () => mine.sieved - mine.queue.length;
    for (let atOnce = 1; ; atOnce = Math.min(2 * atOnce, MOST_FILES_AT_ONCE)) {
      list.append(...mine.found.splice(0, goal - list.children.length).map((group) => row(group, mine.matches)));
      if (!list.querySelector(".on")) list.firstChild?.click();
      if (list.children.length === goal || read() === mine.files.length) break;
      fill(status, `Searching: ${number(read())} of ${count(mine.files.length, "step")} read`);
      if (!mine.queue.length) await loadMatches(mine);
      const files = mine.queue.splice(0, atOnce);
      const unreadable = (error) => (mine.problems.push(error.message), []);
      const groups = (await Promise.all(files.map((file) => readGroups(mine.run, file).catch(unreadable)))).flat();
      if (mine !== search) return;
      mine.found.push(...groups.filter((group) => group.some((episode) => mine.matches(episode, group))));
    }
    const left = mine.found.length > 0 || read() < mine.files.length;
    const leftOut = mine.run.files_left_out;
    fill(status,
      h("span.found", `${count(list.children.length, "group")}${left ? " so far " : ""}`),
      left && h("button.link", { onclick: () => more(mine) }, "Show more"),
      leftOut > 0 && h("div", `This page leaves out ${count(leftOut, "episode file")} to stay small. sapwood view shows all.`),
      unique(mine.problems).slice(0, 3).map((problem) => h("div.bad", problem)));
    if (!list.children.length) fill(detail, h("p.empty", mine.run.files.length ? "No episode matches these filters." : "No episodes yet."));
  }

  function start() {
    const query = { stop: selects.stop.value, only: selects.only.value, least: view.get("least"), most: view.get("most"), text: view.get("text") };
    search = { run: currentRun(), filters: filters(), query, files: wantedFiles(), matches: matcher(), sieved: 0, queue: [], found: [], problems: [] };
    newer.hidden = true;
    fill(list);
    fill(detail);
    more(search);
  }

  function show() {
    setOptions(selects.run, runs.map((run) => [run.index, run.name]));
    const run = currentRun();
    const sets = unique([...run.files.map((file) => file.set), view.get("set")]).filter(Boolean);
    const seenStops = [...run.columns.keys()].filter((key) => key.startsWith("stops.")).map((key) => key.slice(6));
    const stops = unique(["stop", "length", "max_turns", "context", "tool_output", "error", ...seenStops]);
    setOptions(selects.set, [["", "training"], ...sets.map((set) => [set, `evaluation: ${spaced(set)}`])]);
    setOptions(selects.stop, [["", "any"], ...stops.map((stop) => [stop, spaced(stop)])]);
    setOptions(selects.only, Object.entries(ONLY).map(([key, [label]]) => [key, label]));
    setOptions(selects.order, [["", "newest first"], ["oldest", "oldest first"]]);
    const changed = search?.filters !== filters();
    if (changed) for (const [key, input] of Object.entries(inputs)) input.value = view.get(key);
    // New steps never move what is being read: they wait behind a button.
    const moved = !changed && JSON.stringify(search.files) !== JSON.stringify(wantedFiles());
    if (changed || (moved && !search.files.length)) start();
    else newer.hidden = !moved;
  }

  list.onkeydown = (event) => {
    const next = { ArrowDown: event.target.nextSibling, ArrowUp: event.target.previousSibling }[event.key];
    if (!next) return;
    event.preventDefault();
    next.focus();
    next.click();
  };
  const element = h("div", bar, h("div.browser", h("div.side.card", newer, list, status), detail));
  panels.push({ id: "episodes", title: "Episodes", element, show });
})();
