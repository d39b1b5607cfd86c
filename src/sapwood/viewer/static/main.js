// The list of runs, their warnings, the tabs, and the polling that keeps them current.
"use strict";

(() => {
  const POLL_MILLISECONDS = 2000;
  const byId = (id) => document.getElementById(id);
  const currentPanel = () => panels.find(({ id }) => id === view.get("tab")) ?? panels[0];

  function heldOut(run) {
    const lines = run.evals.filter((line) => line.set === "held_out" && isNumber(line.mean));
    const [first, last] = [lines.find((line) => line.basis === lines.at(-1).basis), lines.at(-1)];
    if (!first) return "–";
    const interval = isNumber(last.low) && h("span.muted", { title: `95% interval, ${count(last.count, "task")}` }, ` (${number(last.low)} to ${number(last.high)})`);
    return h("span", first !== last && `${number(first.mean)} → `, h("b", number(last.mean)), interval);
  }

  function runRow(run) {
    const toggle = ({ target }) => view.set({ hide: [...hiddenRuns().filter((index) => index !== run.index), ...(target.checked ? [] : [run.index])].join() });
    const column = (key) => (run.columns.get(key) ?? []).filter(isNumber);
    const [step, planned] = [run.metrics.at(-1)?.step ?? 0, run.manifest.steps];
    const left = run.status === "running" && !embedded && planned > step && mean(column("seconds").slice(-20)) * (planned - step);
    const statusTone = { running: ".live", finished: ".good", failed: ".bad", killed: ".bad" }[run.status] ?? ".warn";
    return [
      h("label", runs.length > 1 && h("input", { type: "checkbox", checked: shownRuns().includes(run), onchange: toggle }), runLabel(run)),
      h(`span.chip${statusTone}`, asText(run.status)),
      h("span", planned > 0 && meter(step / planned), number(step), planned > 0 && h("span.muted", ` / ${number(planned)}`)),
      heldOut(run),
      h("span", { title: "Mean of the last 10 steps" }, number(mean(column("reward").slice(-10)))),
      h("span", duration(sum(column("seconds"))), left > 0 && h("span.muted", `, about ${duration(left)} left`)),
      h("span.muted", asText(run.manifest.model?.name ?? "")),
    ];
  }

  // The latest warning of each kind, with how often it came.
  function notices(run) {
    const notice = (kind, ...content) => h(`div.notice.${kind}`, runs.length > 1 && runLabel(run), content);
    const warnings = unique(run.warnings.map(({ kind }) => kind)).map((kind) => {
      const all = run.warnings.filter((warning) => warning.kind === kind);
      const { step, message } = all.at(-1);
      return notice("warn", h("button.link", { onclick: () => showEpisodes(run, step) }, `Step ${step}`), h("span.message", asText(message)),
        all.length > 1 && h("span.muted", `${all.length} times since step ${all[0].step}`));
    });
    const ended = run.status === "killed" ? "No process holds this run, and it did not end cleanly. The same command resumes it." : run.summary.reason;
    const showEnd = ended && !["finished", "running"].includes(run.status);
    return [run.problems.map((problem) => notice("bad", problem)), showEnd && notice(run.status === "failed" ? "bad" : "warn", h("span.message", asText(ended))), warnings];
  }

  async function show() {
    if (!runs.length) return;
    document.title = `${runs.map((run) => run.name).join(", ")} · Sapwood`;
    fill(byId("runs"), table(["Run", "Status", "Step", "Held-out score", "Reward", "Time", "Model"], runs.map(runRow)));
    fill(byId("warnings"), shownRuns().map(notices));
    for (const panel of panels) {
      panel.element.hidden = panel !== currentPanel();
      panel.tab.hidden = panel.offered?.() === false;
      panel.tab.classList.toggle("on", !panel.element.hidden);
    }
    await currentPanel().show();
  }

  async function refresh() {
    const versions = await source.versions();
    const load = async (version, index) => (runs[index]?.version === version ? runs[index] : tabulate({ ...(await source.overview(index)), index, version }));
    const latest = await Promise.all(versions.map(load));
    const changed = latest.length !== runs.length || latest.some((run, index) => run !== runs[index]);
    runs.splice(0, runs.length, ...latest);
    if (changed) await show();
    else if (currentPanel().everyPoll) await currentPanel().show();
  }

  const report = (text, kind) => fill(byId("connection"), h(`span.${kind}`, text));
  const complain = (error) => report(`Not updating: ${error.message}`, "bad");

  async function poll() {
    if (!document.hidden || !runs.length) await refresh().then(() => report(embedded ? "Saved page" : "Updates live", "muted"), complain);
    if (!embedded) setTimeout(poll, POLL_MILLISECONDS);
  }

  for (const panel of panels) {
    panel.tab = h("button", { hidden: "offered" in panel, onclick: () => view.set({ tab: panel.id }) }, panel.title);
    Object.assign(panel.element, { id: panel.id, hidden: true });
  }
  fill(byId("tabs"), panels.map((panel) => panel.tab));
  fill(byId("panels"), panels.map((panel) => panel.element));
  addEventListener("hashchange", () => show().catch(complain));
  poll();
})();
