// Puts any two episodes side by side, from any steps and runs. The address lists them as `pin`.
"use strict";

function labelPin(button) {
  return fill(button, view.list("pin").includes(button.dataset.pin) ? "Unpin" : view.list("pin").length ? "Compare" : "Pin");
}

// The first pin stays, so that one episode can be held against several others in turn.
function togglePin(group, episode) {
  const [pins, pin] = [view.list("pin"), pinOf(group, episode)];
  if (pins.includes(pin) || !pins.length) view.toggle("pin", pin);
  else view.set({ pin: [pins[0], pin], tab: "compare" });
}

(() => {
  const element = h("div.detail.card");
  const fillColumns = filler(element);
  let turn = 0;

  async function column(pin) {
    const names = pin.split("/");
    const [fileName, id, attempt] = names.splice(-3);
    const run = runNamed(names.join("/"));
    const file = run?.files.find(({ name }) => name === fileName);
    const group = file && (await readKeptGroups(run, file)).groups.find((group) => group.id === Number(id));
    const episodes = (group?.episodes ?? []).filter((episode) => episode.attempt === Number(attempt));
    if (!episodes.length) {
      return { title: [h("span.warn", `${pin} is not on this page.`), h("button.link", { onclick: () => view.toggle("pin", pin) }, "Unpin")], episodes };
    }
    const openGroup = () => showEpisodes(run, { set: file.set ?? "", stage: file.stage, from: file.step, to: file.step, open: groupAddress(group) });
    const place = `${capital(stepTitle(run, file))}, ${file.set ? spaced(file.set) : "training"}`;
    const title = [runs.length > 1 && runLabel(run), h("h3", place), h("button.link", { onclick: openGroup, title: "Open its group" }, isolated(episodes[0].task))];
    return { title, group, episodes, identity: fileIdentity(run, file) };
  }

  async function show() {
    const [mine, pins] = [++turn, view.list("pin")];
    const columns = await Promise.all(pins.map(column));
    if (mine !== turn) return;
    const hint = pins.length < 2 && h("p.empty", pins.length ? "Choose Compare on another episode to put it beside this one." : "Choose Pin on an episode.");
    fillColumns([pins, columns.map(({ identity }) => identity)], () => [sideBySide(columns), hint]);
  }

  addEventListener("hashchange", () => document.querySelectorAll(".pin").forEach(labelPin));
  panels.push({ id: "compare", title: "Compare", element, show, offered: () => view.list("pin").length > 0 });
})();
