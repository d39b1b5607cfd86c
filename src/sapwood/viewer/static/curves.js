// The curves panel. A chart is drawn only while it is on the screen, so long runs open quickly.
"use strict";

(() => {
  const axis = control("select", "x", {}, ["zoom"]);
  const stage = control("select", "chart_stage", {}, ["zoom"]);
  const stageField = field("Stage", stage);
  const smoothing = control("input", "smooth", { type: "range", min: 0, max: 0.99, step: 0.01 });
  const search = control("input", "chart", { type: "search", placeholder: "name" });
  const hint = h("span.muted", "Click a point to read its episodes. Drag to zoom all charts, double-click to reset.");
  const empty = h("p.empty");
  const grids = new Map(SECTIONS.map((title) => [title, h("div.charts")]));
  const sections = [...grids].map(([title, grid]) => h("section", h("h2", title), grid));
  const bar = h("div.bar", stageField, field("Horizontal axis", axis), field("Smoothing", smoothing), field("Find a chart", search), hint);
  const cards = new Map();
  let drawing = false;

  const place = (run, step) => (axis.value === "step" ? step : run.axes[axis.value].get(step) ?? null);

  const isOn = (card, key) => view.list(key).includes(card.chart.title);

  function zoom() {
    const range = view.list("zoom").map(Number);
    return range.length === 2 && range.every(isNumber) && range[0] < range[1] ? range : null;
  }

  // The first and last row of each piece of a series, less the pieces with nothing to draw.
  function spans({ pieces, values }) {
    const starts = [...pieces.keys()].filter((row) => row === 0 || pieces[row] !== pieces[row - 1]);
    return starts
      .map((start, index) => [start, (starts[index + 1] ?? pieces.length) - 1])
      .filter(([start, end]) => values.slice(start, end + 1).some(isNumber));
  }

  function traces(chart, series, pixels) {
    const places = series.steps.map((step) => place(series.run, step));
    const [from, to] = zoom() ?? [-Infinity, Infinity];
    const first = Math.max(0, places.findLastIndex((x) => x !== null && x < from));
    const beyond = places.findIndex((x) => x > to);
    const last = beyond < 0 ? places.length - 1 : beyond;
    const isEval = series.set !== undefined;
    const weight = isEval || chart.exact ? 0 : Number(smoothing.value);
    const smoothed = smooth(series.values, weight, series.pieces);
    const hasMarkers = isEval || series.values.filter(isNumber).length < 20;

    return spans(series).flatMap(([start, end]) => {
      [start, end] = [Math.max(start, first), Math.min(end, last)];
      if (start > end) return [];
      // Stacked series must share their rows, so theirs are evenly spaced.
      const rows = thin(chart.stacked ? series.steps : series.values, start, end, pixels / 4);
      const drawn = (values) => rows.map((row) => values[row]);
      const stage = series.stages[start];
      const name = series.name + (isStaged(series.run) ? ` · ${stageOf(series.run, { stage }).name}` : "");
      const base = { x: drawn(places), type: "scatter", mode: "lines", name: plainText(name), connectgaps: true };
      const faint = { ...base, hoverinfo: "skip" };
      const main = {
        ...base,
        y: drawn(smoothed),
        customdata: drawn(series.values),
        meta: { run: series.run.name, set: series.set ?? "", stage, part: series.part ?? "" },
        text: drawn(series.steps).map(String),
        line: { color: series.color, width: 2 },
        hovertemplate: weight ? "%{customdata:.4~g} (smoothed %{y:.4~g})" : "%{y:.4~g}",
      };
      if (chart.stacked) return [{ ...main, stackgroup: `stage ${stage}`, fillcolor: `${series.color}66`, line: { color: series.color, width: 0.5 } }];
      if (hasMarkers || start === end) Object.assign(main, { mode: "lines+markers", marker: { size: 5 } });
      // Nothing is known of the steps between a lone before and after.
      if (isEval && series.pieces.filter((piece) => piece === series.pieces[start]).length === 2) main.line.dash = "dot";
      if (series.low) return [...intervalTraces(faint, main, drawn(series.low), drawn(series.high)), main];
      const raw = { ...faint, y: drawn(series.values), line: { color: series.color + (darkScheme.matches ? "99" : "70"), width: 1 } };
      return weight ? [raw, main] : [main];
    });
  }

  // A band, which is open where a bound is unknown. A lone point has no band to stand in, so it gets a bar.
  function intervalTraces(faint, { x, line }, low, high) {
    const isKnown = (row) => isNumber(low[row]) && isNumber(high[row]);
    const starts = [...x.keys()].filter((row) => isKnown(row) && !isKnown(row - 1));
    return starts.map((start) => {
      let end = start;
      while (isKnown(end)) end++;
      const [places, lows, highs] = [x, low, high].map((values) => values.slice(start, end));
      const outline = { ...faint, x: [...places, ...places.toReversed()], y: [...lows, ...highs.toReversed()] };
      if (places.length === 1) return { ...outline, line: { color: `${line.color}66`, width: 4 } };
      return { ...outline, line: { width: 0 }, fill: "toself", fillcolor: `${line.color}2b` };
    });
  }

  function layout(card, series) {
    const grid = { gridcolor: cssColor("--line"), zeroline: false, exponentformat: "SI", minexponent: 4 };
    const isLog = isOn(card, "log");
    const steps = series.flatMap(({ steps, values }) => [steps[values.findIndex(isNumber)], steps[values.findLastIndex(isNumber)]]).filter(isNumber);
    const isInChart = (step) => Math.min(...steps) <= step && step <= Math.max(...steps);
    const warned = unique(series.map(({ run }) => run)).flatMap((run) =>
      unique(run.warnings.map(({ step }) => step)).slice(-20).filter(isInChart).map((step) => ({
        type: "line", x0: place(run, step), x1: place(run, step), yref: "paper", y0: 0, y1: 1,
        line: { color: cssColor("--warn"), width: 1, dash: "dot" },
      })));
    const { shapes, annotations } = stageMarks(series, place, zoom(), card.plot.offsetWidth);
    const [from, to] = zoom() ?? [Math.min(...steps), Math.max(...steps)];
    const wholeSteps = axis.value === "step" && to - from < 8 && { dtick: 1 };
    // Plotly would put a constant on a scale of ±1, where a learning rate looks like zero.
    const level = series[0].values.find(isNumber);
    const flat = level >= 0 && series.every(({ values }) => values.every((value) => value === null || value === level)) && !isLog && !series.some(({ low }) => low);
    const height = card.chart.stacked ? { range: [0, 1] } : flat ? { range: [0, 2 * level || 1] } : { autorange: true };
    return {
      ...plotStyle(),
      margin: { ...plotStyle().margin, ...(annotations.length && { t: 16 + Math.max(...annotations.map(({ yshift }) => yshift)) }) },
      shapes: [...shapes, ...warned.filter((line) => line.x0 != null)],
      annotations,
      xaxis: { ...grid, type: "linear", showgrid: false, ...wholeSteps, ...(zoom() ? { range: zoom() } : { autorange: true }) },
      yaxis: { ...grid, ...height, ticklabelstandoff: 4, exponentformat: "e", type: isLog ? "log" : "linear", fixedrange: true, nticks: 6 },
    };
  }

  async function draw(card) {
    const series = card.chart.series();
    const latest = (one) => number(one.values.findLast(isNumber));
    fill(card.legend, series.map((one) => h("span", { title: `${one.name}: the latest value` }, dot(one.color), card.chart.legend ? isolated(one.name) : latest(one))));
    const isNew = !card.plot.on;
    if (!isNew && card.plot.offsetWidth !== card.width) await Plotly.Plots.resize(card.plot);
    card.width = card.plot.offsetWidth;
    const data = series.flatMap((one) => traces(card.chart, one, card.plot.offsetWidth));
    await Plotly.react(card.plot, data, layout(card, series), { displayModeBar: false, responsive: true, showTips: false, doubleClick: "autosize" });
    if (!isNew) return;
    let pending;
    card.plot.on("plotly_click", ({ points, event }) => {
      const distance = (point) => Math.abs(point.yaxis.d2p(point.y) + point.yaxis._offset - event.pointerY);
      const point = points.reduce((best, other) => (distance(other) < distance(best) ? other : best));
      // Waits, since this may be the first half of a double click.
      clearTimeout(pending);
      const { run, ...filters } = point.data.meta;
      pending = setTimeout(() => showEpisodes(runNamed(run), { ...filters, from: point.text, to: point.text }), 320);
    });
    card.plot.on("plotly_doubleclick", () => setTimeout(() => clearTimeout(pending)));
    card.plot.on("plotly_relayout", (change) => {
      const range = card.plot.layout.xaxis.range.map((x) => Number(x.toPrecision(7)));
      if ("xaxis.range[0]" in change || "xaxis.range[1]" in change) view.set({ zoom: range });
      else if (change["xaxis.autorange"]) view.set({ zoom: "" });
    });
  }

  async function redraw(changed = []) {
    changed.forEach((card) => (card.stale = true));
    if (drawing || !cards.size) return;
    drawing = true;
    try {
      await loadPlotly();
      let rested = performance.now();
      for (let card; (card = [...cards.values()].find((card) => card.stale && card.onScreen && card.plot.offsetWidth)); ) {
        card.stale = false;
        await draw(card);
        if (performance.now() - rested < 200) continue;
        await new Promise((resume) => setTimeout(resume)); // lets the browser paint and take input
        rested = performance.now();
      }
    } finally {
      drawing = false;
    }
  }

  const watcher = new IntersectionObserver((entries) => {
    for (const { target, isIntersecting } of entries) target.card.onScreen = isIntersecting;
    redraw();
  });

  function makeCard(chart) {
    const card = { plot: h("div.plot"), legend: h("span.legend"), title: h("h3", { title: chart.hint ?? "" }) };
    const toggle = (key, title) => h("button.small", { name: key, title, onclick: () => view.toggle(key, card.chart.title) }, key);
    card.toggles = [...(chart.stacked ? [] : [toggle("log", "Logarithmic scale")]), toggle("wide", "Use the whole row")];
    card.element = h("figure.card", { card }, h("figcaption", card.title, card.toggles, card.legend), card.plot);
    card.element.dataset.chart = chart.key;
    watcher.observe(card.element);
    return card;
  }

  function show() {
    const shown = shownRuns();
    const steps = Math.max(0, ...shown.map((run) => run.metrics.length));
    setOptions(axis, AXES);
    const stageNames = unique([...shown.filter(isStaged).flatMap((run) => run.stages.map(({ name }) => name)), view.get("chart_stage")]).filter(Boolean);
    setOptions(stage, [["", "all"], ...stageNames.map((name) => [name, name])]);
    stageField.hidden = !stageNames.length;
    smoothing.value = view.get("smooth", steps < 20 ? 0 : steps < 500 ? 0.7 : 0.95);
    if (document.activeElement !== search) search.value = view.get("chart");
    const wanted = view.get("chart").toLowerCase();
    const charts = chartsOf(shown).filter((chart) => `${chart.key} ${chart.title}`.toLowerCase().includes(wanted));
    for (const [key, card] of cards) {
      if (charts.some((chart) => chart.key === key)) continue;
      window.Plotly?.purge(card.plot);
      watcher.unobserve(card.element);
      card.element.remove();
      cards.delete(key);
    }
    for (const chart of charts) {
      if (!cards.has(chart.key)) cards.set(chart.key, makeCard(chart));
      const card = Object.assign(cards.get(chart.key), { chart });
      fill(card.title, visible(chart.title));
      card.toggles.forEach((button) => button.classList.toggle("on", isOn(card, button.name)));
      card.element.classList.toggle("wide", isOn(card, "wide"));
    }
    for (const [title, grid] of grids) {
      const members = charts.filter((chart) => chart.section === title).map((chart) => cards.get(chart.key).element);
      if (members.some((element, index) => grid.children[index] !== element)) fill(grid, members);
      grid.parentElement.hidden = !members.length;
    }
    fill(empty, wanted ? "No chart has that name." : "No step to show yet.").hidden = charts.length > 0;
    redraw([...cards.values()]);
  }

  if (view.get("tab", "curves") === "curves") loadPlotly(); // while the server reads the runs
  panels.push({ id: "curves", title: "Curves", element: h("div", bar, empty, sections), show });
})();
