// Marks the stages on a chart: the name of each that has values in it, and a line where it takes over.
"use strict";

// `place(run, step)` is a step's position on the horizontal axis. Returns Plotly's shapes and annotations.
function stageMarks(series, place, zoom, pixels) {
  const [LETTER_PIXELS, ROW_PIXELS] = [6.5, 13];
  const ends = series.flatMap(({ run, steps, values }) => [values.findIndex(isNumber), values.findLastIndex(isNumber)].map((row) => place(run, steps[row]))).filter(isNumber);
  const [left, right] = zoom ?? [Math.min(...ends), Math.max(...ends)];
  const { l, r } = plotStyle().margin;
  const pixelOf = (x) => ((pixels - l - r) * (Math.max(x, left) - left)) / (right - left || 1);
  const drawnRuns = unique(series.map(({ run }) => run));

  // Runs that begin a stage of the same name at the same place share its mark.
  const marks = new Map();
  for (const run of drawnRuns.filter(isStaged)) {
    const drawn = new Set(series.filter((one) => one.run === run).flatMap(({ stages, values }) => stages.filter((_, row) => values[row] !== null)));
    for (const stage of run.stages.filter(({ index }) => drawn.has(index))) {
      const [x, text] = [place(run, stage.start), stageTitle(stage)];
      if (x === null || x > right || place(run, stage.end) < left) continue;
      const key = `${x} ${text}`;
      marks.set(key, { x, text, tint: marks.has(key) || drawnRuns.length === 1 ? cssColor("--muted") : color(run.index) });
    }
  }
  const sorted = [...marks.values()].sort((a, b) => a.x - b.x);

  // A name that would run into another, as after a short stage, goes a row higher.
  const rowEnds = [];
  const annotations = sorted.map(({ x, text, tint }) => {
    const free = rowEnds.findIndex((end) => end <= pixelOf(x));
    const row = free < 0 ? rowEnds.length : free;
    rowEnds[row] = pixelOf(x) + LETTER_PIXELS * text.length;
    const isNearEnd = rowEnds[row] > pixels - l;
    return {
      text: plainText(text), ...(isNearEnd ? { xref: "paper", x: 1, xanchor: "right" } : { ...(x <= left ? { xref: "paper", x: 0 } : { x }), xanchor: "left" }),
      yref: "paper", y: 1, yanchor: "bottom", yshift: ROW_PIXELS * row, borderpad: 0, showarrow: false, font: { color: tint },
    };
  });
  const shapes = sorted.filter(({ x }) => x > left).map(({ x, tint }) => ({ type: "line", x0: x, x1: x, yref: "paper", y0: 0, y1: 1, line: { color: tint, width: 1 } }));
  return { shapes, annotations };
}
