// The episode browser. It reads one step's file after another, until it has a page of matching groups.
// Under a filter, the server first rules out the files that cannot match. The list follows the run as it goes
// on, while the open group is the one that the address names.
"use strict";

(() => {
  const PAGE = 50;
  const MOST_ROWS_TO_REACH_THE_OPEN_GROUP = 500;
  const MOST_FILES_AT_ONCE = 12;
  const MOST_FILES_SIEVED_AT_ONCE = 1024;
  const list = h("div.list");
  const status = h("div.status.muted", { role: "status" });
  const notice = h("div.notice.warn", { hidden: true });
  const shownGroup = h("div");
  // `found` has the matching groups of each file that has been read or ruled out, and `kept` the files that
  // the server did not rule out. Both go by the file's identity, so only new content is ever read again.
  let search = null;
  let opened = null; // {address, identity} of the group on the screen

  const isCurrent = (mine) => mine === search && mine.filters === episodeFilters.identity();
  const say = (text) => void (fill(notice, text).hidden = !text);

  function markOpenRow() {
    for (const row of list.children) row.classList.toggle("on", row.dataset.address === opened?.address);
  }

  function open(group) {
    opened = { address: groupAddress(group), identity: fileIdentity(group.run, group.file) };
    view.note({ run: group.run.name, open: opened.address });
    say("");
    const { matches } = search;
    fill(shownGroup, groupView(group, (episode) => matches(episode, group)));
    markOpenRow();
  }

  // Shows the group that the address names, as the run folder has it now.
  async function openAddress(mine) {
    const address = view.get("open");
    if (!address) return void (opened = null);
    const file = mine.run.files.find(({ name }) => address.startsWith(`${name}/`));
    const isOnScreen = opened?.address === address;
    if (isOnScreen && !file) return say("This step has left the run, as it does when a resume goes back to a checkpoint.");
    if (isOnScreen && opened.identity === fileIdentity(mine.run, file)) return say(opened.notice);
    const { groups, problem } = file ? await readKeptGroups(mine.run, file) : { groups: [] };
    const group = groups.find((group) => groupAddress(group) === address);
    if (!isCurrent(mine) || view.get("open") !== address) return;
    if (!group) {
      opened = null;
      say("");
      return void fill(shownGroup, h("p.empty", problem || `The group ${address} is not ${mine.run.files_left_out ? "on this saved page" : "in the run. A resume may have discarded it"}.`));
    }
    open(group);
    if (isOnScreen) say((opened.notice = "This step was run again. These are its new episodes."));
  }

  function row(group) {
    const { run, file, episodes } = group;
    const prompt = promptOf(episodes);
    const preview = asText(isMessages(prompt) ? prompt.at(-1)?.content ?? "" : prompt ?? episodes[0].task).slice(0, 200);
    const pip = (episode) => h(`span.pip${isUnscored(episode) ? ".warn" : tone(episode.advantage)}`, { title: isUnscored(episode) ? "unscored" : number(episode.reward) });
    const outcome = episodes.every(isSupervised) || isPair(group)
      ? h("span.last.muted", isPair(group) ? "pair" : "supervised")
      : [h("span.pips", episodes.slice(0, 16).map(pip)), h("span.last", { title: "Mean reward" }, number(mean(groupRewards(group))))];
    const element = h("button.row", { onclick: () => open(group) },
      h("span.head", h("b", `Step ${file.step}`), isStaged(run) && h("span.muted", isolated(stageOf(run, file).name)), outcome),
      h("span.preview.muted", visible(preview)));
    element.dataset.address = groupAddress(group);
    return element;
  }

  // Rows that stay are not touched, so that they keep the focus and their place on the screen.
  function listGroups(groups) {
    const rows = groups.map((group) => (group.row ??= row(group)));
    const wanted = new Set(rows);
    for (const old of [...list.children]) if (!wanted.has(old)) old.remove();
    rows.reduce((next, row) => (row === next ? next.nextSibling : (list.insertBefore(row, next), next)), list.firstChild);
    if (!view.get("open") && groups.length) open(groups[0]);
    markOpenRow();
  }

  // Asks the server which of these files can match. Without an answer, all are read.
  async function sieve(mine, files) {
    const [from, to] = [files[0].step, files.at(-1).step].sort((a, b) => a - b);
    const asked = Object.values(mine.query).some(Boolean) && source.search(mine.run.index, { ...mine.query, set: files[0].set ?? "", from, to });
    const names = asked && (await asked.then((names) => new Set(names), () => null));
    for (const file of files) {
      if (!names || names.has(file.name)) mine.kept.add(fileIdentity(mine.run, file));
      else mine.found.set(fileIdentity(mine.run, file), { groups: [] });
    }
  }

  async function read(mine, file) {
    const { groups, ...trouble } = await readGroups(mine.run, file);
    const matching = groups.filter((group) => group.episodes.some((episode) => mine.matches(episode, group)));
    mine.found.set(fileIdentity(mine.run, file), { groups: matching, ...trouble });
  }

  // Learns more about the files from `at` on. Each call takes on more of them than the last.
  function advance(mine, files, at, calls) {
    const identity = (file) => fileIdentity(mine.run, file);
    const isKept = (file) => mine.kept.has(identity(file));
    const ahead = files.slice(at, at + Math.min(16 + 3 * at, MOST_FILES_SIEVED_AT_ONCE));
    const unread = ahead.filter((file) => !mine.found.has(identity(file)));
    if (!isKept(files[at])) return sieve(mine, unread.filter((file) => !isKept(file)));
    return Promise.all(unread.filter(isKept).slice(0, Math.min(2 ** calls, MOST_FILES_AT_ONCE)).map((file) => read(mine, file)));
  }

  async function updateList(mine) {
    const turn = ++mine.turn;
    const files = episodeFilters.wantedFiles(mine.run);
    const openFile = files.findIndex(({ name }) => view.get("open").startsWith(`${name}/`));
    const [groups, problems] = [[], []];
    let [at, calls, rows] = [0, 0, mine.rows];
    while (at < files.length && (groups.length < rows || (at <= openFile && groups.length < MOST_ROWS_TO_REACH_THE_OPEN_GROUP))) {
      const found = mine.found.get(fileIdentity(mine.run, files[at]));
      if (found) {
        found.groups.forEach((group) => groups.push(group));
        if (found.problem) problems.push(found.problem);
        if (at++ === openFile) rows = Math.max(rows, 1 + groups.findLastIndex((group) => groupAddress(group) === view.get("open")));
        continue;
      }
      if (!mine.isListed) {
        listGroups(groups);
        fill(status, `Searching: ${number(at)} of ${count(files.length, "step")} read`);
      }
      const isReading = mine.kept.has(fileIdentity(mine.run, files[at]));
      await advance(mine, files, at, isReading ? calls++ : calls);
      if (!isCurrent(mine) || turn !== mine.turn) return;
    }
    listGroups(groups.slice(0, rows));
    if (!mine.isListed && mine.rows === PAGE) list.scrollTop = (list.querySelector(".on")?.offsetTop ?? 0) - list.clientHeight / 2;
    mine.isListed = true;
    const left = groups.length > rows || at < files.length;
    const showMore = () => updateList(Object.assign(mine, { rows: rows + PAGE, isListed: false }));
    const leftOut = mine.run.files_left_out;
    fill(status,
      h("span.found", `${count(list.children.length, "group")}${left ? " so far " : ""}`),
      left && h("button.link", { onclick: showMore }, "Show more"),
      leftOut > 0 && h("div", `This page leaves out ${count(leftOut, "episode file")} to stay small. sapwood view shows all.`),
      unique(problems).slice(0, 3).map((problem) => h("div.bad", problem)));
    if (!view.get("open")) fill(shownGroup, h("p.empty", mine.run.files.length ? "No episode matches these filters." : "No episodes yet."));
  }

  async function show() {
    const filters = episodeFilters.identity();
    const isNew = search?.filters !== filters;
    const run = episodeFilters.show(isNew);
    if (isNew || !run) {
      [search, opened] = [null, null];
      [list, status, shownGroup].forEach((element) => fill(element));
      say("");
    }
    if (!run) return void fill(shownGroup, h("p.empty", absentRun()));
    search ??= { filters, query: episodeFilters.query(), matches: episodeFilters.matcher(), found: new Map(), kept: new Set(), rows: PAGE, turn: 0 };
    if (run.status === "missing" && search.isListed) return;
    // What could not be read is tried again.
    for (const [key, { failed }] of search.found) if (failed || search.run.status === "missing") search.found.delete(key);
    const mine = Object.assign(search, { run });
    await openAddress(mine);
    if (isCurrent(mine)) updateList(mine); // a long search must not hold up the polling
  }

  list.onkeydown = moveWithArrows;
  const element = h("div", episodeFilters.bar, h("div.browser", h("div.side.card", list, status), h("div.detail.card", notice, shownGroup)));
  panels.push({ id: "episodes", title: "Episodes", element, show });
})();
