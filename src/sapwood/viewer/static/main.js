// The tabs, and the polling that keeps the page current.
"use strict";

(() => {
  const POLL_MILLISECONDS = 2000;
  let isBehind = false; // The last poll failed, so a panel may have gone without its data.
  const byId = (id) => document.getElementById(id);
  const currentPanel = () => panels.find(({ id }) => id === view.get("tab")) ?? panels[0];

  async function show() {
    if (!runs.length) return;
    document.title = `${runs.map((run) => run.name).join(", ")} · Sapwood`;
    showHeader();
    for (const panel of panels) {
      panel.element.hidden = panel !== currentPanel();
      panel.tab.hidden = panel.offered?.() === false;
      panel.tab.classList.toggle("on", !panel.element.hidden);
    }
    await currentPanel().show();
  }

  async function load(version, index) {
    const known = runs[index];
    if (known?.version === version) return known;
    const overview = await source.overview(index);
    // What was last read of a folder that has gone is still worth seeing.
    if (overview.status === "missing" && known?.path === overview.path) return { ...known, status: "missing", version };
    return tabulate({ ...overview, index, version });
  }

  async function refresh() {
    const versions = await source.versions();
    const latest = await Promise.all(versions.map(load));
    const changed = latest.length !== runs.length || latest.some((run, index) => run !== runs[index]);
    runs.splice(0, runs.length, ...latest);
    if (changed || isBehind) await show();
    else if (currentPanel().everyPoll) await currentPanel().show();
    isBehind = false;
  }

  const report = (text, kind) => fill(byId("connection"), h(`span.${kind}`, text));
  function complain(error) {
    isBehind = true;
    report(`Not updating: ${error.message}`, "bad");
  }

  // One poll runs at a time. A hidden tab does not poll, and catches up as soon as it is shown.
  let polling = Promise.resolve();
  let timer;
  function poll() {
    polling = polling.then(async () => {
      if (!document.hidden || !runs.length) await refresh().then(() => report(embedded ? `Saved on ${runs[0].saved_at}` : "Updates live", "muted"), complain);
      clearTimeout(timer);
      if (!embedded) timer = setTimeout(poll, POLL_MILLISECONDS);
    });
  }

  for (const panel of panels) {
    panel.tab = h("button", { hidden: "offered" in panel, onclick: () => view.set({ tab: panel.id }) }, panel.title);
    Object.assign(panel.element, { id: panel.id, hidden: true });
  }
  fill(byId("tabs"), panels.map((panel) => panel.tab));
  fill(byId("panels"), panels.map((panel) => panel.element));
  addEventListener("hashchange", () => show().catch(complain));
  addEventListener("visibilitychange", poll);
  darkScheme.addEventListener("change", () => show().catch(complain));
  poll();
})();
