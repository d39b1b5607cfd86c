// Turns metric lines into the list of charts and their series. Draws nothing.
"use strict";

const KNOWN_CHARTS = [
  ["Learning", "reward", "Training reward", "Mean reward of the step's scored episodes"],
  ["Learning", "length", "Length", "Sampled tokens in an episode"],
  ["Learning", "entropy", "Entropy", "A fall towards 0 means that the policy has stopped exploring"],
  ["Learning", "kl", "KL to the reference", "How far the policy has moved from its start"],
  ["Learning", "signal", "Groups with signal", "Share of groups whose rewards differ; the others teach nothing"],
  ["Learning", "reward_std", "Reward spread", "Standard deviation of the reward"],
  ["Learning", "unscored", "Unscored episodes", "The environment or a grader failed"],
  ["Update", "loss", "Loss"],
  ["Update", "grad_norm", "Gradient norm"],
  ["Update", "lr", "Learning rate"],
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
    run.axes.minutes.set(line.step, (seconds += line.seconds ?? 0) / 60);
    run.axes.tokens.set(line.step, (tokens += line.tokens_sampled ?? 0));
  });
  return run;
}

// An exponential average, corrected so that its start is not pulled towards zero.
function smooth(values, weight) {
  let average = 0;
  let mass = 0;
  return values.map((value) => {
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

// A series is {run, name, color, steps, values}. An evaluation's also has its set, and may have low and high.
function metricSeries(run, key, more) {
  const steps = run.metrics.map((line) => line.step);
  return { run, name: run.name, color: color(run.index), steps, values: run.columns.get(key), ...more };
}

function evalCharts(shown) {
  return unique(shown.flatMap((run) => run.evals.map((line) => line.set))).flatMap((set) => {
    const linesOf = (run) => run.evals.filter((line) => line.set === set);
    const chart = (key, title, hint, pick) => ({
      section: "Learning", key, title, hint,
      series: () => shown.filter((run) => linesOf(run).length).map((run) => {
        const column = (read) => linesOf(run).map((line) => read(line) ?? null);
        return { run, set, name: run.name, color: color(run.index), steps: column((line) => line.step), ...pick(column) };
      }),
    });
    const title = set === "held_out" ? "Held-out score" : `Score on ${set}`;
    const parts = unique(shown.flatMap(linesOf).flatMap((line) => Object.keys(line.parts ?? {})));
    return [
      chart(`eval.${set}`, title, "The band is the 95% interval", (column) => ({
        values: column((line) => line.mean), low: column((line) => line.low), high: column((line) => line.high),
      })),
      ...(parts.length > 1 ? parts : []).map((part) => ({
        ...chart(`eval.${set}.${part}`, `${title}: ${part}`, "", (column) => ({ values: column((line) => line.parts?.[part]) })),
        minor: true,
      })),
    ];
  });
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
  return run.columns.get(key).map((value, row) => (total(row) ? value / total(row) : null));
}

// A chart is {section, key, title, hint, series()}.
function chartsOf(shown) {
  const keys = unique(shown.flatMap((run) => [...run.columns.keys()]));
  const plain = (section, key, title, hint) => ({
    section, key, title, hint, exact: key === "lr",
    series: () => shown.filter((run) => run.columns.has(key)).map((run) => metricSeries(run, key)),
  });
  const known = KNOWN_CHARTS.filter(([, key]) => keys.includes(key)).map((chart) => plain(...chart));
  const unknown = keys.filter((key) => !/^(parts\.|stops\.|seconds_)/.test(key) && !known.some((chart) => chart.key === key));
  const evals = evalCharts(shown);
  const stops = { section: "Learning", title: "Stop reasons", hint: "Share of episodes", stacked: true };
  const time = { section: "Time and work", title: "Time split", hint: "Seconds. They overlap when sampling runs ahead" };
  return [
    ...evals.filter((chart) => !chart.minor),
    ...known.filter((chart) => chart.key === "reward"),
    ...keys.filter((key) => key.startsWith("parts.")).map((key) => plain("Learning", key, `Reward part: ${key.slice(6)}`, "Before weighting")),
    ...known.filter((chart) => chart.key !== "reward"),
    ...evals.filter((chart) => chart.minor),
    ...splitCharts(shown, keys, "stops.", stops, stopShares),
    ...splitCharts(shown, keys, "seconds_", time, (run, key) => run.columns.get(key)),
    ...unknown.map((key) => plain("Other", key, key)),
  ];
}
