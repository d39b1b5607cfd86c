// Compares two evaluations of a set: their scores, pass@k, scores by column and parts, and each task's replies.
"use strict";

const evalFile = (run, line) => line && run.files.find((file) => file.set === line.set && file.step === line.step && file.stage === (line.stage ?? 0));

// Opens an evaluation's task beside the same task at the start of its stage, or at the end if this is the start.
function showBeforeAndAfter({ run: { name }, file, id }) {
  const run = runNamed(name);
  const files = run.files.filter(({ set, stage }) => set === file.set && stage === file.stage);
  const after = file.name === files[0].name ? files.at(-1) : file;
  view.set({ tab: "evaluations", ...switchTo(run), eval_set: file.set, before: files[0].name, after: after.name, changed: id });
}

(() => {
  const PAGE = 200;
  const selects = {
    run: runSelect(),
    set: control("select", "eval_set", {}, ["before", "after", "changed"]),
    before: control("select", "before"),
    after: control("select", "after"),
  };
  const [empty, scores, list, status, detail] = [h("p.empty"), h("div.card.scores"), h("div.list"), h("div.status.muted"), h("div.detail.card")];
  const [fillScores, fillList, fillDetail] = [scores, list, detail].map(filler);
  const body = h("div", scores, h("div.browser", h("div.side.card", status, list), detail));
  let rows = PAGE;
  let turn = 0;

  // An evaluation goes by the name of its episode file, or by its place if that file is not here.
  const nameOf = (run, line) => evalFile(run, line)?.name ?? `${line.set}/${line.stage ?? 0}/${line.step}`;
  const isSame = (a, b) => a?.step === b?.step && a?.stage === b?.stage && a?.basis === b?.basis;

  function scoreTable(run, before, after) {
    const stage = stageOf(run, after);
    const isComparable = before.basis === after.basis && stageOf(run, before).measure === stage.measure;
    const difference = (old, now) => (isComparable && isNumber(old) && isNumber(now) ? now - old : null);
    const row = (name, read, note) => {
      const change = difference(read(before), read(after));
      return [h("span", name, note && h("span.muted", ` (${note})`)), number(read(before)), number(read(after)), h(`span${change < 0 ? ".bad" : ""}`, signed(change))];
    };
    const score = (line) => h("span", h("b", number(line.mean)), bounds(line.low, line.high), h("span.muted", ", "), taskCounts(line));
    const paired = stage.scores[after.set];
    const hasInterval = paired && isSame(paired.before, before) && isSame(paired.after, after);
    const noInterval = h("span.muted", " (an interval is given only from a stage's first evaluation to its last)");
    const byMean = (value) => (line) => line.by?.[value]?.mean;
    const byChange = (value) => difference(byMean(value)(before), byMean(value)(after)) ?? 0;
    const [values, parts] = ["by", "parts"].map((key) => keysIn([before, after], key));
    const byRow = (value) => row([`${stage.by ?? "column"}: `, isolated(value)], byMean(value), count((after.by?.[value] ?? before.by[value])?.count, "task"));
    const neutral = (name, read) => [name, number(read(before)), number(read(after)), signed(difference(read(before), read(after)))];
    return [
      !isComparable && h("p.warn", "These two evaluations used different tasks or rewards, so their scores are not comparable."),
      table(["", capital(stepTitle(run, before)), capital(stepTitle(run, after)), "Change"], [
        [h("b", setTitle(after.set, stage.measure)), score(before), score(after), hasInterval ? changeView(paired) : h("span", signed(difference(before.mean, after.mean)), isComparable && noInterval)],
        ...keysIn([before, after], "pass_at").map((k) => row(`pass@${k}`, (line) => line.pass_at?.[k])),
        ...values.toSorted((a, b) => byChange(a) - byChange(b)).map(byRow),
        ...(parts.length > 1 ? parts : []).map((part) => neutral(["part: ", isolated(part)], (line) => line.parts?.[part])),
        ...(before.tool_calls || after.tool_calls ? [neutral("tool errors", (line) => line.tool_errors)] : []),
        ...(isNumber(after.length) ? [neutral("length", (line) => line.length)] : []),
      ]),
    ];
  }

  // The tasks of both evaluations, those that fell first and then those that rose, each by the most.
  function pairTasks(before, after) {
    const key = (group) => `${group.id} ${group.episodes[0].task}`;
    const earlier = new Map(before.map((group) => [key(group), group]));
    const tasks = after.filter((group) => earlier.has(key(group))).map((group) => {
      const groups = [earlier.get(key(group)), group];
      const means = groups.map((group) => mean(groupRewards(group)));
      // Means of the same rewards in another order may differ in their last bit.
      return { id: String(group.id), groups, means, change: means.includes(null) ? null : Number((means[1] - means[0]).toFixed(12)) };
    });
    const rank = ({ change }) => (change < 0 ? 0 : change > 0 ? 1 : 2);
    return tasks.sort((a, b) => rank(a) - rank(b) || Math.abs(b.change) - Math.abs(a.change));
  }

  function taskRow({ id, groups: [, { episodes }], means, change }) {
    const prompt = promptOf(episodes);
    const preview = asText(isMessages(prompt) ? prompt.at(-1)?.content ?? "" : episodes[0].task).slice(0, 200);
    const onclick = () => (view.note({ changed: id }), show());
    return h("button.row", { onclick, value: id },
      h("span.head", h("span", `${number(means[0])} → ${number(means[1])}`), h(`span.last${tone(change)}`, change === null ? "unscored" : signed(change))),
      h("span.preview.muted", visible(preview)));
  }

  function showTasks(run, files, [before, after], isComparable) {
    const tasks = pairTasks(before.groups, after.groups).map((task) => (isComparable ? task : { ...task, change: undefined }));
    const identity = files.map((file) => file && fileIdentity(run, file));
    const at = Math.max(0, tasks.findIndex(({ id }) => id === view.get("changed")));
    const listed = Math.max(rows, PAGE * Math.ceil((at + 1) / PAGE));
    const tally = (test) => number(tasks.filter(({ change }) => test(change)).length);
    fill(status,
      isComparable ? h("span.found", `${tally((change) => change < 0)} fell, ${tally((change) => change > 0)} rose, ${tally((change) => change === 0)} unchanged `) : count(tasks.length, "task"),
      tasks.length > listed && h("button.link", { onclick: () => ((rows = listed + PAGE), show()) }, "Show more"),
      unique([before.problem, after.problem]).map((problem) => problem && h("div.bad", problem)));
    fillList([identity, listed], () => tasks.slice(0, listed).map(taskRow));
    const task = tasks[at];
    for (const row of list.children) row.classList.toggle("on", row.value === task.id);
    const column = (group, side) => ({ title: h("h3", `${side ? "After" : "Before"}: ${stepTitle(run, group.file)}`), group, episodes: group.episodes });
    fillDetail([identity, task?.id], () => (task
      ? [h("h3", isolated(task.groups[1].episodes[0].task)), sideBySide(task.groups.map(column))]
      : h("p.empty", files.every(Boolean) ? "These two evaluations have no task in common." : "The episodes of one of these evaluations are not here.")));
    if (task && list.dataset.scrolled !== String(identity)) list.scrollTop = list.children[at].offsetTop - list.clientHeight / 2;
    list.dataset.scrolled = identity;
  }

  async function show() {
    const mine = ++turn;
    const run = chooseRun(selects.run, runs);
    setOptions(selects.set, unique((run?.evals ?? []).map(({ set }) => set)).map((set) => [set, spaced(set)]), "held_out");
    // A resume that changes the rewards evaluates a step again, and only the later episodes are kept.
    const lines = [...new Map((run?.evals ?? []).filter(({ set }) => set === selects.set.value).map((line) => [`${line.stage} ${line.step}`, line])).values()];
    const options = lines.map((line) => [nameOf(run, line), stepTitle(run, line)]);
    body.hidden = lines.length < 2;
    fill(empty, run ? "There are no two evaluations to compare yet." : absentRun()).hidden = !body.hidden;
    const firstLike = (other) => lines.findIndex((line) => line.basis === other.basis && line.stage === other.stage);
    // A stage that has only just begun has nothing to be compared with.
    setOptions(selects.after, options, options.at(lines.findLastIndex((line, index) => firstLike(line) < index))?.[0]);
    const after = lines[selects.after.selectedIndex];
    setOptions(selects.before, options, options[firstLike(after)]?.[0]);
    if (body.hidden) return;
    const before = lines[selects.before.selectedIndex];
    fillScores([run.name, before, after, stageOf(run, after)], () => scoreTable(run, before, after));
    const files = [before, after].map((line) => evalFile(run, line));
    const read = await Promise.all(files.map((file) => (file ? readKeptGroups(run, file) : { groups: [] })));
    if (mine !== turn) return;
    showTasks(run, files, read, before.basis === after.basis);
    // Once a task has been chosen, a later evaluation does not take its place.
    if (view.get("changed")) view.note({ run: run.name, before: selects.before.value, after: selects.after.value });
  }

  list.onkeydown = moveWithArrows;
  const bar = h("div.bar", field("Run", selects.run), field("Set", selects.set), field("Before", selects.before), field("After", selects.after));
  panels.push({ id: "evaluations", title: "Evaluations", element: h("div", bar, empty, body), show, offered: () => runs.some((run) => run.evals.length) });
})();
