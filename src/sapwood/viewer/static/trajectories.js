// The optimizer panel: on one held-out task, the agent's loss against the baselines', and its actions.
"use strict";

(() => {
  const ACTIONS = {
    lr_scale: ["Learning rate", "log"],
    momentum_coef: ["Momentum", "linear"],
    grad_clip_threshold: ["Gradient clipping", "linear"],
    weight_decay_this_step: ["Weight decay", "linear"],
  };
  const selects = Object.fromEntries(["run", "evaluation", "task"].map((key) => [key, control("select", key)]));
  const about = h("span.muted");
  const empty = h("p.empty");
  const measures = h("div.card.scroll.measures");

  function makeCard(key, title) {
    const card = { plot: h("div.plot"), legend: h("span.legend") };
    card.element = h(key === "loss" ? "figure.card.wide" : "figure.card", h("figcaption", h("h3", title), card.legend), card.plot);
    card.element.dataset.chart = `inner.${key}`;
    return card;
  }

  const loss = makeCard("loss", "Validation loss of the inner model");
  const actions = Object.entries(ACTIONS).map(([key, [title, scale]]) => ({ key, scale, ...makeCard(key, title) }));
  const body = h("div", h("div.charts.inner", loss.element, actions.map(({ element }) => element)), measures);
  let read = null;
  let turn = 0;

  function draw(card, lines, scale, steps, shapes = []) {
    const grid = { gridcolor: cssColor("--line"), zeroline: false, fixedrange: true };
    const data = lines.map(({ name, values, first, tint, width }) => ({
      name: plainText(name), x: values.map((_, index) => first + index), y: values, mode: values.length > 1 ? "lines" : "markers",
      line: { color: tint, width }, hovertemplate: "%{y:.4~g}",
    }));
    return Plotly.react(card.plot, data, {
      ...plotStyle(), shapes,
      xaxis: { ...grid, showgrid: false, range: [0, steps] },
      yaxis: { ...grid, type: scale, nticks: 6, ticklabelstandoff: 4, tickformat: ".3~g", ...(scale === "log" ? { dtick: "D2" } : { rangemode: "tozero" }) },
    }, { displayModeBar: false, responsive: true });
  }

  async function showEpisode({ trace, parts }) {
    const { threshold, ...spec } = trace.task_spec;
    const curves = [["Agent", trace.loss], ...Object.entries(trace.baselines ?? {})];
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
    setOptions(selects.run, runs.filter(hasTraces).map((run) => [run.index, run.name]));
    const run = runs[selects.run.value];
    const files = (run?.files ?? []).filter(({ set }) => set).reverse();
    setOptions(selects.evaluation, files.map(({ name, set, step }) => [name, `${spaced(set)}, step ${step}`]));
    const file = files[selects.evaluation.selectedIndex];
    const key = file && `${run.index} ${run.version} ${file.name}`;
    if (file && read?.key !== key) read = { key, groups: readGroups(run, file) };
    const episodes = file ? (await Promise.all([read.groups, loadPlotly()]))[0].flat().filter(({ trace }) => trace) : [];
    if (mine !== turn) return;
    setOptions(selects.task, episodes.map(({ task }) => [task, task]));
    body.hidden = about.hidden = !episodes.length;
    fill(empty, "No evaluation on the optimizer environment to show.").hidden = !body.hidden;
    if (episodes.length) await showEpisode(episodes[selects.task.selectedIndex]);
  }

  const bar = h("div.bar", field("Run", selects.run), field("Evaluation", selects.evaluation), field("Task", selects.task), about);
  panels.push({ id: "optimizer", title: "Optimizer", element: h("div", bar, empty, body), show, offered: () => runs.some(hasTraces) });
})();
