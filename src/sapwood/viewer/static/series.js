// Turns metric lines into the list of charts and their series. Draws nothing.
"use strict";

const KNOWN_CHARTS = [
  ["Learning", "reward", "Training reward", "Mean reward of the step's scored episodes"],
  ["Learning", "length", "Length", "Sampled tokens in an episode"],
  ["Learning", "entropy", "Entropy", "A fall towards 0 means that the policy has stopped exploring"],
  ["Learning", "kl", "KL to the reference", "How far the policy has moved from its start"],
  ["Learning", "teacher_kl", "KL to the teacher", "For each token that the student sampled"],
  ["Learning", "signal", "Groups with signal", "Share of groups whose rewards differ; the others teach nothing"],
  ["Learning", "reward_std", "Reward spread", "Standard deviation of the reward"],
  ["Learning", "unscored", "Unscored episodes", "The environment or a grader failed"],
  ["Learning", "turns", "Turns", "Mean number in an episode"],
  ["Learning", "tool_calls", "Tool calls"],
  ["Learning", "tool_errors", "Tool errors", "Calls whose result begins with Error:"],
  ["Update", "loss", "Loss"],
  ["Update", "grad_norm", "Gradient norm"],
  ["Update", "lr", "Learning rate"],
  ["Update", "update_kl", "KL of each update", "How far one update moved the policy, for each episode"],
  ["Update", "clip_share", "Clipped share"],
  ["Update", "logprob_gap", "Log-probability gap", "Between the sampler and the learner"],
  ["Update", "staleness", "Staleness", "Updates between an episode's sampling and its training"],
  ["Time and work", "seconds", "Seconds a step"],
  ["Time and work", "tokens_sampled", "Tokens sampled"],
  ["Time and work", "tokens_trained", "Tokens trained", "Distinct tokens in the update"],
  ["Time and work", "episodes", "Episodes"],
];
const SECTIONS = ["Learning", "Update", "Time and work", "Other"];
// Apart from the runs' colours, so that a share or a phase is not taken for a run.
const SPLIT_COLORS = ["#d9822b", "#a05bc8", "#d14b63", "#1a9fae", "#9a8a22", "#8a6248"];
const UNREMARKABLE = ["stops.stop", "seconds_idle"];
const MOST_LINES_IN_A_CHART = 6;
const AXES = [["step", "Step"], ["minutes", "Minutes"], ["tokens", "Tokens sampled"]];

// Gives the run `columns`, a list of values for each numeric key, and `axes`, each step's place on each axis.
function tabulate(run) {
  run.columns = new Map();
  run.axes = { minutes: new Map([[0, 0]]), tokens: new Map([[0, 0]]) };
  let seconds = 0;
  let tokens = 0;
  run.metrics.forEach((line, row) => {
    leaves(line, (key, value) => {
      if (!isNumber(value) || key === "step" || key === "stage") return;
      if (!run.columns.has(key)) run.columns.set(key, Array(run.metrics.length).fill(null));
      run.columns.get(key)[row] = value;
    });
    run.axes.minutes.set(line.step, (seconds += isNumber(line.seconds) ? line.seconds : 0) / 60);
    run.axes.tokens.set(line.step, (tokens += isNumber(line.tokens_sampled) ? line.tokens_sampled : 0));
  });
  return run;
}

// An exponential average, corrected so that its start is not pulled towards zero. It starts afresh in each piece.
function smooth(values, weight, pieces) {
  let average = 0;
  let mass = 0;
  return values.map((value, row) => {
    if (pieces[row] !== pieces[row - 1]) mass = 0;
    if (value === null) return null;
    mass = mass * weight + 1;
    return (average += (value - average) / mass);
  });
}

// The rows worth drawing of those from `first` to `last`: both ends, and each bucket's lowest and highest,
// so that no spike is lost.
function thin(values, first, last, buckets) {
  const size = Math.ceil((last - first + 1) / buckets);
  if (size <= 2) return [...values.keys()].slice(first, last + 1);
  const rows = [first, last];
  for (let start = first; start <= last; start += size) {
    let [low, high] = [start, start];
    for (let row = start; row <= Math.min(last, start + size - 1); row++) {
      if (values[row] === null) continue;
      if (values[low] === null || values[row] < values[low]) low = row;
      if (values[high] === null || values[row] > values[high]) high = row;
    }
    rows.push(low, high);
  }
  return unique(rows).sort((a, b) => a - b);
}

// The stage that the curves are narrowed to, by name, so that it applies to every run.
const isInChosenStage = (run, line) => ["", stageOf(run, line).name].includes(view.get("chart_stage"));

// A series is {run, name, color, steps, stages, pieces, values}, and its line is broken between pieces. An
// evaluation's also has its `set`, and may have `low` and `high`. A reward part's has its `part`.
function metricSeries(run, key, { values = run.columns.get(key), ...more } = {}) {
  const stages = run.metrics.map((line) => line.stage ?? 0);
  const chosen = view.get("chart_stage") ? values.map((value, row) => (isInChosenStage(run, run.metrics[row]) ? value : null)) : values;
  return { run, name: run.name, color: color(run.index), steps: run.metrics.map((line) => line.step), stages, pieces: stages, values: chosen, ...more };
}

// Scores on other tasks or rewards are not comparable, so a new `basis` starts a new piece, as a stage does.
function evalSeries(run, lines, readers, more) {
  const column = (read) => lines.map(read).map((value) => (isNumber(value) ? value : null));
  return {
    run, set: lines[0].set, name: run.name, color: color(run.index),
    steps: column((line) => line.step), stages: column((line) => line.stage ?? 0),
    pieces: lines.map((line) => `${line.stage} ${line.basis}`),
    ...Object.fromEntries(Object.entries(readers).map(([key, read]) => [key, column(read)])),
    ...more,
  };
}

const keysIn = (lines, key) => unique(lines.flatMap((line) => (isObject(line[key]) ? Object.keys(line[key]) : [])));

// A run's charts with several lines each: pass@k, and the score for each value of the column `eval.by`.
function breakdownCharts(run, lines, key, title, suffix) {
  const chart = (field, title, hint, names, label, read) => names.length > 0 && {
    section: "Learning", key: `${key}.${field}.${run.index}`, title: title + suffix, hint, legend: true,
    series: () => names.map((name, index) => evalSeries(run, lines, { values: (line) => read(line[field]?.[name]) }, { name: label(name), color: SPLIT_COLORS[index] })),
  };
  const values = keysIn(lines, "by");
  const change = (value) => {
    const means = lines.map((line) => line.by?.[value]?.mean).filter(isNumber);
    return means.at(-1) - means[0] || 0;
  };
  const isCut = values.length > MOST_LINES_IN_A_CHART;
  const drawn = isCut ? values.toSorted((a, b) => change(a) - change(b)).slice(0, MOST_LINES_IN_A_CHART) : values;
  const byTitle = `${title} by ${stageOf(run, lines.at(-1)).by ?? "column"}${isCut ? `: the ${drawn.length} of ${values.length} that gained least` : ""}`;
  return [
    chart("pass_at", `${title}: pass@k`, "The chance that one of k rollouts succeeds", keysIn(lines, "pass_at").slice(-MOST_LINES_IN_A_CHART), (k) => `pass@${k}`, (score) => score),
    chart("by", byTitle, "The Evaluations tab has every value", drawn, String, (score) => score?.mean),
  ].filter(Boolean);
}

// A log-probability and a reward never share a chart.
function evalCharts(shown) {
  const sets = unique(shown.flatMap((run) => run.evals.map((line) => line.set)));
  const measures = unique(shown.flatMap((run) => run.stages.map((stage) => stage.measure)));
  return sets.flatMap((set) => measures.flatMap((measure) => {
    const linesOf = (run) => run.evals.filter((line) => line.set === set && stageOf(run, line).measure === measure && isInChosenStage(run, line));
    const scored = shown.filter((run) => linesOf(run).length);
    if (!scored.length) return [];
    const chart = (key, title, hint, readers, more) => ({
      section: "Learning", key, title, hint, series: () => scored.map((run) => evalSeries(run, linesOf(run), readers, more)),
    });
    const [key, title] = [`${measure === "reward" ? "eval" : measure}.${set}`, setTitle(set, measure)];
    const parts = keysIn(scored.flatMap(linesOf), "parts");
    return [
      chart(key, title, "The band is the 95% interval", { values: (line) => line.mean, low: (line) => line.low, high: (line) => line.high }),
      ...scored.flatMap((run) => breakdownCharts(run, linesOf(run), key, title, shown.length > 1 ? `: ${run.name}` : "")),
      ...(parts.length > 1 ? parts : []).map((part) => ({
        ...chart(`${key}.${part}`, `${title}: ${part}`, "", { values: (line) => line.parts?.[part] }, { part }),
        minor: true,
      })),
    ];
  }));
}

// One chart for each run, with a series for each key that starts with `prefix`.
function splitCharts(shown, keys, prefix, chart, valuesOf) {
  const members = keys.filter((key) => key.startsWith(prefix)).sort((a, b) => UNREMARKABLE.includes(a) - UNREMARKABLE.includes(b));
  const colorOf = (key) => (UNREMARKABLE.includes(key) ? "#a9b2ab" : SPLIT_COLORS[members.indexOf(key) % SPLIT_COLORS.length]);
  const keysOf = (run) => members.filter((key) => run.columns.has(key));
  return shown.filter((run) => keysOf(run).length).map((run) => ({
    ...chart,
    key: `${prefix}${run.index}`,
    title: chart.title + (shown.length > 1 ? `: ${run.name}` : ""),
    legend: true,
    series: () => keysOf(run).map((key) => metricSeries(run, key, {
      name: spaced(key.slice(prefix.length)), color: colorOf(key), values: valuesOf(run, key),
    })),
  }));
}

function stopShares(run, key) {
  const total = (row) => sum(Object.values(run.metrics[row].stops ?? {}));
  return run.columns.get(key).map((value, row) => (total(row) > 0 ? value / total(row) : null));
}

// A chart is {section, key, title, hint, series()}.
function chartsOf(shown) {
  const hasValues = (run, key) => run.columns.get(key).some((value, row) => value !== null && isInChosenStage(run, run.metrics[row]));
  const usesTools = shown.some((run) => run.columns.get("tool_calls")?.some(Boolean));
  const keys = unique(shown.flatMap((run) => [...run.columns.keys()].filter((key) => hasValues(run, key))))
    .filter((key) => usesTools || !["tool_calls", "tool_errors"].includes(key));
  const plain = (section, key, title, hint, more) => ({
    section, key, title, hint, exact: key === "lr",
    series: () => shown.filter((run) => run.columns.has(key)).map((run) => metricSeries(run, key, more)),
  });
  const known = KNOWN_CHARTS.filter(([, key]) => keys.includes(key)).map((chart) => plain(...chart));
  const unknown = keys.filter((key) => !/^(parts\.|stops\.|seconds_)/.test(key) && !known.some((chart) => chart.key === key));
  const ofSources = unknown.filter((key) => /^sources\.[^.]+\.(reward|signal|length)$/.test(key));
  const sourceChart = (key) => {
    const [, source, metric] = key.split(".");
    return plain("Learning", key, `${KNOWN_CHARTS.find(([, known]) => known === metric)[2]}: ${source}`, "One entry of the mix");
  };
  const evals = evalCharts(shown);
  const stops = { section: "Learning", title: "Stop reasons", hint: "Share of episodes", stacked: true };
  const time = { section: "Time and work", title: "Time split", hint: "Seconds. They overlap when sampling runs ahead" };
  return [
    ...evals.filter((chart) => !chart.minor),
    ...known.filter((chart) => chart.key === "reward"),
    ...ofSources.filter((key) => key.endsWith(".reward")).map(sourceChart),
    ...keys.filter((key) => key.startsWith("parts.")).map((key) => plain("Learning", key, `Reward part: ${key.slice(6)}`, "Before weighting", { part: key.slice(6) })),
    ...known.filter((chart) => chart.key !== "reward"),
    ...ofSources.filter((key) => !key.endsWith(".reward")).map(sourceChart),
    ...evals.filter((chart) => chart.minor),
    ...splitCharts(shown, keys, "stops.", stops, stopShares),
    ...splitCharts(shown, keys, "seconds_", time, (run, key) => run.columns.get(key)),
    ...unknown.filter((key) => !ofSources.includes(key)).map((key) => plain("Other", key, key)),
  ];
}
