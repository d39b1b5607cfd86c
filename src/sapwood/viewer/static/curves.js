// The curves panel. A chart is drawn only while it is on the screen, so long runs open quickly.
"use strict";

(() => {
  const axis = control("select", "x");
  const smoothing = control("input", "smooth", { type: "range", min: 0, max: 0.99, step: 0.01 });
  const search = control("input", "chart", { type: "search", placeholder: "name" });
  const hint = h("span.muted", "Click a point to read its episodes. Drag to zoom all charts, double-click to reset.");
  const empty = h("p.empty");
  const grids = new Map(SECTIONS.map((title) => [title, h("div.charts")]));
  const sections = [...grids].map(([title, grid]) => h("section", h("h2", title), grid));
  const bar = h("div.bar", field("Horizontal axis", axis), field("Smoothing", smoothing), field("Find a chart", search), hint);
  const cards = new Map();
  let zoom = null;
  let drawing = false;

  const place = (run, step) => (axis.value === "step" ? step : run.axes[axis.value].get(step) ?? null);

  function traces(chart, series, pixels) {
    const places = series.steps.map((step) => place(series.run, step));
    const [from, to] = zoom?.axis === axis.value ? zoom.range : [-Infinity, Infinity];
    const first = Math.max(0, places.findLastIndex((x) => x !== null && x < from));
    const beyond = places.findIndex((x) => x > to);
    // Stacked series must share their rows, so theirs are evenly spaced.
    const rows = thin(chart.stacked ? series.steps : series.values, first, beyond < 0 ? places.length - 1 : beyond, pixels / 4);
    const drawn = (values) => rows.map((row) => values[row]);
    const base = { x: drawn(places), type: "scatter", mode: "lines", name: plainText(series.name), connectgaps: true };
    const faint = { ...base, hoverinfo: "skip" };
    const isEval = series.set !== undefined;
    const weight = isEval || chart.exact ? 0 : Number(smoothing.value);
    const main = {
      ...base,
      y: drawn(smooth(series.values, weight)),
      customdata: drawn(series.values),
      meta: [series.run.index, series.set ?? ""],
      text: drawn(series.steps).map(String),
      line: { color: series.color, width: 2 },
      hovertemplate: weight ? "%{customdata:.4~g} (smoothed %{y:.4~g})" : "%{y:.4~g}",
    };
    if (chart.stacked) return [{ ...main, stackgroup: "all", fillcolor: `${series.color}66`, line: { color: series.color, width: 0.5 } }];
    if (isEval || series.values.filter(isNumber).length < 20) Object.assign(main, { mode: "lines+markers", marker: { size: 5 } });
    if (series.low) {
      const edge = { ...faint, line: { width: 0 } };
      return [{ ...edge, y: drawn(series.low) }, { ...edge, y: drawn(series.high), fill: "tonexty", fillcolor: `${series.color}22` }, main];
    }
    return weight ? [{ ...faint, y: drawn(series.values), line: { color: `${series.color}38`, width: 1 } }, main] : [main];
  }

  function layout(card, series) {
    const grid = { gridcolor: cssColor("--line"), zeroline: false, exponentformat: "SI", minexponent: 4 };
    const warned = unique(series.map(({ run }) => run)).flatMap((run) =>
      unique(run.warnings.map(({ step }) => step)).slice(-20).map((step) => ({
        type: "line", x0: place(run, step), x1: place(run, step), yref: "paper", y0: 0, y1: 1,
        line: { color: cssColor("--warn"), width: 1, dash: "dot" },
      })));
    // Plotly would put a constant on a scale of ±1, where a learning rate looks like zero.
    const level = series[0].values.find(isNumber);
    const flat = level > 0 && series.every(({ values }) => values.every((value) => value === null || value === level)) && !card.log && !series.some(({ low }) => low);
    const height = card.chart.stacked ? { range: [0, 1] } : flat ? { range: [0, 2 * level] } : { autorange: true };
    return {
      ...plotStyle(),
      shapes: warned.filter((line) => line.x0 != null),
      xaxis: { ...grid, type: "linear", showgrid: false, ...(zoom?.axis === axis.value ? { range: [...zoom.range] } : { autorange: true }) },
      yaxis: { ...grid, ...height, ticklabelstandoff: 4, exponentformat: "e", type: card.log ? "log" : "linear", fixedrange: true, nticks: 6 },
    };
  }

  async function draw(card) {
    const series = card.chart.series();
    const latest = (one) => number(one.values.findLast(isNumber));
    fill(card.legend, series.map((one) => h("span", { title: `${one.name}: the latest value` }, dot(one.color), card.chart.legend ? one.name : latest(one))));
    const isNew = !card.plot.on;
    const data = series.flatMap((one) => traces(card.chart, one, card.plot.offsetWidth));
    await Plotly.react(card.plot, data, layout(card, series), { displayModeBar: false, responsive: true, showTips: false, doubleClick: "autosize" });
    if (!isNew) return;
    let pending;
    card.plot.on("plotly_click", ({ points, event }) => {
      const distance = (point) => Math.abs(point.yaxis.d2p(point.y) + point.yaxis._offset - event.pointerY);
      const point = points.reduce((best, other) => (distance(other) < distance(best) ? other : best));
      // Waits, since this may be the first half of a double click.
      clearTimeout(pending);
      pending = setTimeout(() => showEpisodes(runs[point.data.meta[0]], point.text, point.data.meta[1]), 320);
    });
    card.plot.on("plotly_doubleclick", () => setTimeout(() => clearTimeout(pending)));
    card.plot.on("plotly_relayout", (change) => {
      if ("xaxis.range[0]" in change || "xaxis.range[1]" in change) zoom = { axis: axis.value, range: [...card.plot.layout.xaxis.range] };
      else if (change["xaxis.autorange"]) zoom = null;
      else return;
      redraw([...cards.values()]);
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
    const toggle = (label, title, apply) => h("button.small", { title, onclick: ({ target }) => apply(target.classList.toggle("on")) }, label);
    const log = toggle("log", "Logarithmic scale", (on) => { card.log = on; redraw([card]); });
    const wide = toggle("wide", "Use the whole row", (on) => { card.element.classList.toggle("wide", on); window.Plotly?.Plots.resize(card.plot); redraw([card]); });
    card.element = h("figure.card", { card }, h("figcaption", card.title, !chart.stacked && log, wide, card.legend), card.plot);
    card.element.dataset.chart = chart.key;
    watcher.observe(card.element);
    return card;
  }

  function show() {
    const shown = shownRuns();
    const steps = Math.max(0, ...shown.map((run) => run.metrics.length));
    setOptions(axis, AXES);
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
      fill(Object.assign(cards.get(chart.key), { chart }).title, chart.title);
    }
    for (const [title, grid] of grids) {
      const members = charts.filter((chart) => chart.section === title).map((chart) => cards.get(chart.key).element);
      if (members.some((element, index) => grid.children[index] !== element)) fill(grid, members);
      grid.parentElement.hidden = !members.length;
    }
    fill(empty, steps ? "No chart has that name." : "No step to show yet.").hidden = charts.length > 0;
    redraw([...cards.values()]);
  }

  if (view.get("tab", "curves") === "curves") loadPlotly(); // while the server reads the runs
  matchMedia("(prefers-color-scheme: dark)").onchange = () => redraw([...cards.values()]);
  panels.push({ id: "curves", title: "Curves", element: h("div", bar, empty, sections), show });
})();
