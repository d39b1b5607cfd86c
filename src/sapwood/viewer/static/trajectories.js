// The optimizer panel: the agent against the baselines over all held-out tasks, then its loss and actions on one.
"use strict";

(() => {
  const ACTIONS = {
    lr_scale: ["Learning rate (log scale)", "log"],
    momentum_coef: ["Momentum", "linear"],
    grad_clip_threshold: ["Gradient clipping", "linear"],
    weight_decay_this_step: ["Weight decay", "linear"],
  };
  const MAX_STEPS = 100; // The environment charges this for a task that is not solved.
  const selects = { run: runSelect(), evaluation: control("select", "evaluation"), task: control("select", "task") };
  const about = h("span.muted");
  const empty = h("p.empty");
  const measures = h("div.card.scroll.measures");

  function makeCard(key, title) {
    const card = { plot: h("div.plot"), legend: h("span.legend") };
    card.element = h(key === "loss" ? "figure.card.wide" : "figure.card", h("figcaption", h("h3", title), card.legend), card.plot);
    card.element.dataset.chart = `inner.${key}`;
    return card;
  }

  const loss = makeCard("loss", "Validation loss of the inner model (log scale)");
  const actions = Object.entries(ACTIONS).map(([key, [title, scale]]) => ({ key, scale, ...makeCard(key, title) }));
  const solved = makeCard("solved", "Share of tasks solved, by inner step");
  const ranking = h("div.card.scroll.ranking");
  const body = h("div",
    h("h2", "All tasks"), h("div.overall", ranking, solved.element),
    h("h2", "One task"), h("div.bar", field("Task", selects.task), about),
    h("div.charts.inner", loss.element, actions.map(({ element }) => element)), measures);
  let turn = 0;

  // Left to itself, Plotly labels nothing on a logarithmic axis whose values lie close together.
  function logAxis(values) {
    const logs = values.filter((value) => value > 0).map(Math.log10);
    if (!logs.length) return {};
    const [low, high] = [Math.min(...logs), Math.max(...logs)];
    const margin = Math.max(0.05, (1 - (high - low)) / 2); // at least one power of ten is in view
    return { range: [low - margin, high + margin], dtick: high - low > 2.5 ? 1 : "D2" };
  }

  function draw(card, lines, scale, steps, shapes = []) {
    const grid = { gridcolor: cssColor("--line"), zeroline: false, fixedrange: true };
    const data = lines.map(({ name, values, first, tint, width }) => ({
      name: plainText(name), x: values.map((_, index) => first + index), y: values, mode: values.length > 1 ? "lines" : "markers",
      line: { color: tint, width }, hovertemplate: "%{y:.4~g}",
    }));
    const height = scale === "log" ? logAxis([...lines.flatMap(({ values }) => values), ...shapes.map(({ y0 }) => y0)]) : { rangemode: "tozero" };
    return Plotly.react(card.plot, data, {
      ...plotStyle(), shapes,
      xaxis: { ...grid, showgrid: false, range: [0, steps] },
      yaxis: { ...grid, type: scale, nticks: 6, ticklabelstandoff: 4, tickformat: ".3~g", ...height },
    }, { displayModeBar: false, responsive: true });
  }

  const curvesOf = (trace) => ({ Agent: trace.loss, ...trace.baselines });
  const isSolved = (trace, name) => curvesOf(trace)[name].at(-1) <= trace.task_spec.threshold;
  const stepsOf = (trace, name) => (isSolved(trace, name) ? curvesOf(trace)[name].length - 1 : MAX_STEPS);

  // Each method's mean steps on each task, best method first. Only tasks with every baseline's curve count.
  function compare(groups) {
    const names = unique(groups.flatMap(({ episodes }) => Object.keys(curvesOf(episodes[0].trace))));
    const tasks = groups.filter(({ episodes }) => episodes.every(({ trace }) => names.every((name) => curvesOf(trace)[name])));
    const traces = tasks.flatMap(({ episodes }) => episodes.map(({ trace }) => trace));
    const methods = names.map((name, index) => ({
      name, tint: color(index), width: index ? 1.3 : 2.5,
      steps: tasks.map(({ episodes }) => mean(episodes.map(({ trace }) => stepsOf(trace, name)))),
      solvedAt: traces.filter((trace) => isSolved(trace, name)).map((trace) => stepsOf(trace, name)),
    }));
    return { tasks, episodes: traces.length, agent: methods[0], methods: methods.toSorted((a, b) => mean(a.steps) - mean(b.steps)) };
  }

  function showRanking({ tasks, episodes, agent, methods }) {
    const row = (method) => {
      const saved = method.steps.map((steps, task) => steps - agent.steps[task]);
      const average = mean(saved);
      const error = Math.sqrt(sum(saved.map((one) => (one - average) ** 2)) / (saved.length - 1) / saved.length);
      const against = method === agent ? ["", ""] : [
        h("span", h("b", signed(average)), isNumber(error) && h("span.muted", ` ± ${number(error)}`)),
        [saved.filter((one) => one > 0), saved.filter((one) => one === 0), saved.filter((one) => one < 0)].map(({ length }) => length).join(" / "),
      ];
      return [h("span.name", dot(method.tint), isolated(method.name)), h("b", number(mean(method.steps))), `${Math.round((100 * method.solvedAt.length) / episodes)}%`, ...against];
    };
    fill(ranking,
      table(["Fewest steps first", "Mean steps", "Solved", "Steps the agent saves", "Agent wins / ties / loses"], methods.map(row)),
      h("p.muted", `Over ${count(tasks.length, "task")}. An unsolved task counts as ${MAX_STEPS} steps. ± is one standard error, paired by task: a difference within two of them could be noise.`));
    const shares = ({ solvedAt }) => Array.from({ length: MAX_STEPS + 1 }, (_, step) => solvedAt.filter((at) => at <= step).length / episodes);
    return draw(solved, methods.map((method) => ({ ...method, values: shares(method), first: 0 })), "linear", MAX_STEPS);
  }

  // The task with the median lead over the best baseline, so that the first one shown is no outlier.
  function typicalTask({ tasks, agent, methods }) {
    const rival = methods.find((method) => method !== agent);
    const lead = (task) => (rival?.steps[task] ?? 0) - agent.steps[task];
    return tasks[[...tasks.keys()].sort((a, b) => lead(a) - lead(b))[tasks.length >> 1]]?.episodes[0].task;
  }

  async function showEpisode({ trace, parts }) {
    const { threshold, ...spec } = trace.task_spec;
    const curves = Object.entries(curvesOf(trace));
    const lines = curves.map(([name, values], index) => ({ name, values, first: 0, tint: color(index), width: index ? 1.3 : 2.5 }));
    const steps = Math.max(1, ...lines.map(({ values }) => values.length - 1));
    const ending = (values) => `${values.at(-1) <= threshold ? "" : "not in "}${count(values.length - 1, "step")}`;
    const level = { type: "line", xref: "paper", x0: 0, x1: 1, y0: threshold, y1: threshold, line: { color: cssColor("--muted"), width: 1, dash: "dot" } };
    fill(about, Object.entries({ ...spec, threshold }).map(([name, value]) => `${name} ${asText(value)}`).join(" · "));
    fill(loss.legend, lines.map(({ name, values, tint }) => h("span", dot(tint), `${name}: ${ending(values)}`)));
    fill(measures, table(Object.keys(parts).map(spaced), [Object.values(parts).map(number)]));
    await Promise.all([
      draw(loss, lines, "log", steps, [level]),
      ...actions.map((card) => draw(card, [{ name: card.key, values: trace.actions[card.key] ?? [], first: 1, tint: color(0), width: 2 }], card.scale, steps)),
    ]);
  }

  const hasTraces = (run) => run.columns.has("parts.steps_to_threshold") || run.evals.some((line) => line.parts?.steps_to_threshold);

  async function show() {
    const mine = ++turn;
    const run = chooseRun(selects.run, runs.filter(hasTraces));
    const files = (run?.files ?? []).filter(({ set }) => set).reverse();
    setOptions(selects.evaluation, files.map((file) => [file.name, `${spaced(file.set)}, ${stepTitle(run, file)}`]), files.find(({ set }) => set === "held_out")?.name);
    const file = files[selects.evaluation.selectedIndex];
    const [read] = file ? await Promise.all([readKeptGroups(run, file), loadPlotly()]) : [{ groups: [] }];
    if (mine !== turn) return;
    const groups = read.groups.filter(({ episodes }) => episodes.every(({ trace }) => trace?.loss && trace.task_spec));
    body.hidden = !groups.length;
    fill(empty, run || runNamed(view.get("run")) ? "No evaluation on the optimizer environment to show." : absentRun()).hidden = !body.hidden;
    if (!groups.length) return;
    const comparison = compare(groups);
    const typical = typicalTask(comparison);
    setOptions(selects.task, groups.map(({ episodes: [{ task }] }) => [task, task === typical ? `${task} (the median case)` : task]), typical);
    await Promise.all([showRanking(comparison), showEpisode(groups[selects.task.selectedIndex].episodes[0])]);
  }

  // A task is of one evaluation, so a link to it names both.
  selects.task.onchange = () => view.set({ run: selects.run.value, evaluation: selects.evaluation.value, task: selects.task.value });
  const bar = h("div.bar", field("Run", selects.run), field("Evaluation", selects.evaluation));
  panels.push({ id: "optimizer", title: "Optimizer", element: h("div", bar, empty, body), show, offered: () => runs.some(hasTraces) });
})();
