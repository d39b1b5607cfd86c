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

// A resume writes a step's file again under the same name, so the name alone does not identify the content.
const fileIdentity = (run, file) => JSON.stringify([run.name, file.name, file.stamp, file.set, file.stage]);

function parseEpisode(line) {
  try {
    const episode = JSON.parse(line);
    return isNumber(episode.group) && Array.isArray(episode.turns ?? []) ? episode : null;
  } catch {
    return null;
  }
}

// A file's `groups`, each {run, file, id, episodes}, and a `problem` if it had damaged lines, which are left
// out. So is a last line without its newline, which is torn. If it `failed`, it is worth reading again.
async function readGroups(run, file) {
  const text = await source.episodes(run.index, file.name).catch(() => "");
  if (!text) return { groups: [], problem: `episodes/${file.name} could not be read`, failed: true };
  const episodes = text.split("\n").slice(0, -1).map(parseEpisode);
  const groups = new Map();
  for (const episode of episodes.filter(Boolean)) {
    if (!groups.has(episode.group)) groups.set(episode.group, { run, file, id: episode.group, episodes: [] });
    groups.get(episode.group).episodes.push(episode);
  }
  const damaged = episodes.indexOf(null);
  return { groups: [...groups.values()], problem: damaged >= 0 && `episodes/${file.name} line ${damaged + 1}: damaged` };
}

// The same, for the panels that show a few files again and again.
const FILES_KEPT = 6;
const keptFiles = new Map();
function readKeptGroups(run, file) {
  const key = fileIdentity(run, file);
  const reading = keptFiles.get(key) ?? readGroups(run, file);
  reading.then(({ failed }) => failed && keptFiles.delete(key));
  keptFiles.delete(key);
  keptFiles.set(key, reading);
  if (keptFiles.size > FILES_KEPT) keptFiles.delete(keptFiles.keys().next().value);
  return reading;
}
