// Where the data comes from: the server, or the page itself.
"use strict";

const embedded = JSON.parse(document.getElementById("embedded").textContent);

async function request(path) {
  const response = await fetch(path, { signal: AbortSignal.timeout(60000) });
  if (!response.ok) throw new Error(await response.text());
  return response;
}

const source = embedded
  ? {
      versions: async () => embedded.map(() => "fixed"),
      overview: async (run) => embedded[run].overview,
      ledger: async (run) => embedded[run].ledger,
      episodes: async (run, name) => embedded[run].episodes[name],
      search: async (run) => Object.keys(embedded[run].episodes),
    }
  : {
      versions: async () => (await request("runs")).json(),
      overview: async (run) => (await request(`runs/${run}/overview`)).json(),
      ledger: async (run) => (await request(`runs/${run}/ledger`)).json(),
      episodes: async (run, name) => (await request(`runs/${run}/episodes/${encodeURIComponent(name)}`)).text(),
      search: async (run, filters) => (await request(`runs/${run}/search?${new URLSearchParams(filters)}`)).json(),
    };

// A file's episodes, as a list of groups. A last line without its newline is torn, and is left out.
async function readGroups(run, file) {
  const groups = new Map();
  (await source.episodes(run.index, file.name)).split("\n").slice(0, -1).forEach((line, index) => {
    try {
      const episode = JSON.parse(line);
      if (!groups.has(episode.group)) groups.set(episode.group, []);
      groups.get(episode.group).push(episode);
    } catch {
      throw new Error(`episodes/${file.name} line ${index + 1}: damaged`);
    }
  });
  return [...groups.values()];
}
