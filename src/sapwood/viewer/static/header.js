// What stands above every panel: the runs with their stages and scores, and their warnings.
"use strict";

const hasBounds = (low, high) => isNumber(low) && isNumber(high);
const bounds = (low, high) => hasBounds(low, high) && h("span.muted", { title: "95% interval" }, ` (${number(low)} to ${number(high)})`);

// How many tasks an evaluation's score rests on, and how many it leaves out.
function taskCounts(line) {
  const tasks = Array.isArray(line.rewards) ? line.rewards.filter((reward) => !isNumber(reward)).length : line.unscored;
  // A task with several samples still has a score if only some of them failed.
  const unscored = tasks > 0 ? number(tasks) : line.samples > 1 && line.unscored > 0 && count(line.unscored, "rollout");
  return [
    isNumber(line.count) && h("span.muted", count(line.count, "task"), line.samples > 1 && ` × ${line.samples} samples`),
    unscored && h("span.warn", { title: "The score leaves these out" }, `, ${unscored} unscored`),
  ];
}

// A change is coloured only if its interval leaves out zero.
function changeView({ before, change, change_interval: interval }) {
  if (!before) return "–";
  if (!isNumber(change)) return h("span.warn", "unknown: the tasks or rewards changed");
  const [low, high] = Array.isArray(interval) ? interval : [];
  const isClear = hasBounds(low, high) && (low > 0 || high < 0);
  return h("span.change", h(`b${isClear ? tone(change) : ""}`, signed(change)), bounds(low, high), !isClear && h("span.warn", " could be noise"));
}

const showHeader = (() => {
  const LONGEST_UNFOLDED = 320;
  const STATUS_TONES = { running: ".live", finished: ".good", failed: ".bad", killed: ".bad", damaged: ".bad", missing: ".bad" };
  const fillNotices = filler(document.getElementById("warnings"));
  const unfolded = new Set();

  function scoreCells({ scores, measure }) {
    const score = scores.held_out;
    if (!score) return ["–", "–"];
    const { before, after } = score;
    const at = (line) => h("span.muted", ` at step ${number(line.step)}`);
    const beforeUnscored = before && taskCounts(before)[1];
    return [
      h("span.score",
        measure !== "reward" && h("span", `${MEASURES[measure]} `),
        before && h("span", number(before.mean), at(before), beforeUnscored, " → "),
        h("span", h("b", number(after.mean)), bounds(after.low, after.high), at(after), h("span.muted", ", ")),
        h("span", taskCounts(after))),
      changeView(score),
    ];
  }

  // A column's numbers, in one stage or in all.
  const numbersOf = (run, key, stage) => (run.columns.get(key) ?? []).filter((value, row) => value !== null && (!stage || (run.metrics[row].stage ?? 0) === stage.index));

  function rewardCell(run, stage) {
    const latest = numbersOf(run, "reward", stage).slice(-10);
    return h("span", { title: `Mean of the last ${count(latest.length, "step")}` }, number(mean(latest)));
  }

  function stageRow(run, stage) {
    const name = h("span.stage", isolated(stage.name), stage.algorithm && h("span.muted", ` ${asText(stage.algorithm)}`));
    if (!stage.begun) return [name, h("span.muted", "not begun"), "", "", "", "", "", ""];
    const endedEarly = stage.stopped_by && stage.stopped_by !== "steps" && h("span.muted", `stopped by ${spaced(stage.stopped_by)}`);
    const steps = stage.end > stage.start ? `${number(stage.start + 1)} to ${number(stage.end)}` : "–";
    return [name, endedEarly, steps, ...scoreCells(stage), rewardCell(run, stage), duration(sum(numbersOf(run, "seconds", stage))), ""];
  }

  function runRows(run) {
    const [step, planned] = [run.metrics.at(-1)?.step ?? 0, run.manifest.steps];
    const isLive = run.status === "running" && !embedded;
    const left = isLive && planned > step && mean(numbersOf(run, "seconds").slice(-20)) * (planned - step);
    const isSnapshot = run.status === "running" && embedded;
    const row = [
      h("label", runs.length > 1 && h("input", { type: "checkbox", checked: shownRuns().includes(run), onchange: () => view.toggle("hide", run.name) }), runLabel(run)),
      isSnapshot ? h("span.chip.warn", "unfinished when saved") : h(`span.chip${STATUS_TONES[run.status] ?? ".warn"}`, asText(run.status)),
      h("span", planned > 0 && meter(step / planned), number(step), planned > 0 && h("span.muted", ` / ${number(planned)}`)),
      ...(isStaged(run) ? ["", "", ""] : [...scoreCells(run.stages[0]), rewardCell(run, run.stages[0])]),
      h("span", { title: "Without evaluations" }, duration(sum(numbersOf(run, "seconds"))), left > 0 && h("span.muted", `, about ${duration(left)} left`)),
      h("span.muted", asText(run.manifest.model?.name ?? "")),
    ];
    return [row, ...(isStaged(run) && shownRuns().includes(run) ? run.stages.map((stage) => stageRow(run, stage)) : [])];
  }

  // A long message is folded to one line: its first and its last, which in a traceback names the error.
  function message(key, text, earlier = []) {
    const lines = visible(text).trim().split("\n");
    if (lines.length === 1 && text.length <= LONGEST_UNFOLDED && !earlier.length) return h("span.message", lines[0]);
    const ontoggle = ({ target }) => (target.open ? unfolded.add(key) : unfolded.delete(key));
    const gist = lines.length > 1 ? `${lines[0].slice(0, 160)} … ${lines.at(-1).slice(0, 160)}` : lines[0].slice(0, LONGEST_UNFOLDED);
    return h("details", { open: unfolded.has(key), ontoggle }, h("summary", h("span.message", gist)), [text, ...earlier].map((text) => h("pre", visible(text))));
  }

  function whyItEnded(run) {
    return {
      killed: "No process holds this run, and it did not end cleanly. The same command resumes it.",
      unfinished: `This folder was moved or copied from ${run.recipe.out} before the run ended. Nothing is training in it.`,
      missing: `${run.path} has been moved or deleted. The page keeps the curves that it had read.`,
      damaged: "summary.json or manifest.json is missing or damaged, so it is not known how this run ended.",
      finished: "",
      running: "",
    }[run.status] ?? run.summary.reason;
  }

  // The latest warning of each kind, with how often it came. Earlier ones that say something else are folded in.
  function notices(run) {
    const notice = (kind, ...content) => h(`div.notice.${kind}`, runs.length > 1 && runLabel(run), content);
    const warnings = [...Map.groupBy(run.warnings, ({ kind }) => kind)].map(([kind, all]) => {
      const { step, message: text } = all.at(-1);
      const openStep = () => {
        const files = runNamed(run.name).files.filter((file) => file.step === step);
        showEpisodes(run, { from: step, to: step, set: files[0]?.set ?? "" });
      };
      const earlier = all.filter((other) => other.message !== text).slice(-20).reverse().map((other) => `Step ${other.step}: ${asText(other.message)}`);
      return notice("warn", h("button.link", { onclick: openStep }, `Step ${step}`), message(`${run.name} ${kind}`, asText(text), earlier),
        all.length > 1 && h("span.muted", `${all.length} times since step ${all[0].step}`));
    });
    const ended = whyItEnded(run);
    return [
      run.problems.map((problem) => notice("bad", message(problem, problem))),
      ended ? notice(STATUS_TONES[run.status] === ".bad" ? "bad" : "warn", message(run.name, asText(ended))) : null,
      warnings,
    ];
  }

  return () => {
    fill(document.getElementById("runs"), table(["Run", "Status", "Step", "Held-out score", "Change", "Recent reward", "Time", "Model"], runs.flatMap(runRows)));
    const said = shownRuns().map((run) => [run.name, color(run.index), run.status, whyItEnded(run), run.problems, run.warnings]);
    fillNotices(said, () => shownRuns().map(notices));
  };
})();
