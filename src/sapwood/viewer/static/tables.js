// The panels that are tables: the ledger, and the recipes and manifests side by side.
"use strict";

(() => {
  const element = h("div.stack");

  function ledgerCard(run, ledger) {
    const caps = run.manifest.budget ?? {};
    const work = Object.keys(ledger.by_work);
    const units = unique([caps, ledger.spent, ledger.reserved].flatMap(Object.keys)).sort();
    const rows = units.map((unit) => {
      const spent = ledger.spent[unit] ?? 0;
      const used = isNumber(caps[unit]) ? h("span", meter(spent / caps[unit]), `${Math.floor((100 * spent) / caps[unit])}%`) : "";
      const sources = work.filter((what) => ledger.by_work[what][unit]).map((what) => h("span.chip", `${what} `, h("b", number(ledger.by_work[what][unit]))));
      return [spaced(unit), h("b", number(spent)), number(ledger.reserved[unit]), number(caps[unit]), used, h("span.chips", sources)];
    });
    return h("section.card.scroll",
      h("h3", runLabel(run)),
      ledger.problem && h("p.bad", ledger.problem),
      rows.length ? table(["Unit", "Spent", "Reserved", "Cap", "Used", "Spent on"], rows) : h("p.empty", "Nothing has been spent yet."),
      ledger.forfeited > 0 && h("p.warn", `${count(ledger.forfeited, "reservation")} left open by a crash, and counted in full.`));
  }

  let drawn;
  async function show() {
    if (!element.children.length) fill(element, h("p.empty", "Reading the ledger…"));
    const shown = shownRuns();
    const ledgers = await Promise.all(shown.map((run) => source.ledger(run.index)));
    const now = JSON.stringify([ledgers, shown.map((run) => [run.name, color(run.index), run.manifest.budget])]);
    if (now !== drawn) fill(element, shown.map((run, index) => ledgerCard(run, ledgers[index])));
    drawn = now;
  }

  // The ledger changes within a step, when nothing else does.
  panels.push({ id: "ledger", title: "Ledger", element, show, everyPoll: true });
})();

(() => {
  const differences = control("input", "differences", { type: "checkbox" });
  const bar = h("div.bar", h("label", differences, " Only what differs"));
  const tables = h("div.stack");

  function comparison(title, shown, pick) {
    const values = new Map();
    shown.forEach((run, column) => leaves(pick(run), (key, value) => {
      if (!values.has(key)) values.set(key, shown.map(() => "–"));
      values.get(key)[column] = visible(asText(value));
    }));
    const differs = (cells) => unique(cells).length > 1;
    const rows = [...values]
      .filter(([, cells]) => differs(cells) || !differences.checked)
      .map(([key, cells]) => [key, ...cells.map((cell) => h(differs(cells) ? "code.differs" : "code", cell))]);
    return rows.length > 0 && h("section.card.settings", table([title, ...shown.map(runLabel)], rows));
  }

  function show() {
    const shown = shownRuns();
    bar.hidden = shown.length < 2;
    differences.checked = !bar.hidden && view.get("differences") !== "";
    fill(tables, ["Recipe", "Manifest", "Summary"].map((title) => comparison(title, shown, (run) => run[title.toLowerCase()])));
  }

  panels.push({ id: "recipe", title: "Recipe", element: h("div", bar, tables), show });
})();
