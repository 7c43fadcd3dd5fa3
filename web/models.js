// Before Run, the loaders say which models are missing, how to get them, and what is installed in their place.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { change, redraw, widgetOf, willRun } from "./frontend.js";
import { miniatureChanges } from "./miniature.js";
import { addSource } from "./notes.js";

const KINDS = { H3KilnEncoderLoader: "encoder", H3KilnTransformerLoader: "transformer", H3KilnVAELoader: "vae" };
const NAMES = { encoder: "the encoder", transformer: "the transformer", vae: "the VAE" };

const answers = new Map(); // by query. An old one is shown until the new one comes.
const asked = new Set();

async function ask(query) {
  asked.add(query);
  const reply = await api.fetchApi(`/canvas/h3-kiln/missing?${query}`);
  if (reply.ok) answers.set(query, await reply.json());
  redraw();
}

function askAgain() {
  asked.clear();
  redraw();
}

// The loaders in sets with one model of each kind, since that is what one download fetches. Most workflows have one.
function modelSets(places) {
  const sets = [];
  for (const place of places) {
    const kind = KINDS[place.node.type];
    const widget = kind && willRun(place) && widgetOf(place, "model");
    if (!widget) continue;
    const name = widget.value ?? "";
    let set = sets.find(({ names }) => !(kind in names) || names[kind] === name);
    if (!set) {
      set = { names: {}, loaders: [] };
      sets.push(set);
    }
    set.names[kind] = name;
    set.loaders.push(place);
  }
  return sets;
}

function installedChanges(missing) {
  const replaceable = missing.filter(({ installed }) => installed.length);
  return replaceable.flatMap(({ place, installed }) => [
    { place, name: "model", value: installed[0] },
    { place, name: "precision", value: "auto" }, // a quantised file runs only as it is stored
  ]);
}

// The first loader that misses its model speaks for all.
function* notesOn(missing, places) {
  const [first, ...others] = missing;
  const swaps = installedChanges(missing);
  const actions = [];
  if (swaps.length) actions.push({ label: "Use the installed files", run: () => change(swaps) });
  actions.push({ label: "Try the miniature", run: () => change(miniatureChanges(places)) });

  const lines = [`Not on this machine: ${missing.map(({ kind }) => NAMES[kind]).join(", ")}.`, first.download.trim()];
  if (swaps.length) lines.push(`Installed: ${missing.flatMap(({ installed }) => installed.slice(0, 1)).join(", ")}`);
  yield [first.place, { text: lines.join("\n"), level: "warning", actions }];
  for (const { place } of others) yield [place, { text: "Not on this machine.", level: "warning" }];
}

addSource(function* missingModels(places) {
  for (const { names, loaders } of modelSets(places)) {
    const query = new URLSearchParams(names).toString();
    if (!asked.has(query)) ask(query);
    const missing = [];
    for (const kind of Object.values(KINDS)) {
      const answer = answers.get(query)?.[kind];
      if (!answer) continue;
      for (const place of loaders) if (KINDS[place.node.type] === kind) missing.push({ place, kind, ...answer });
    }
    if (missing.length) yield* notesOn(missing, places);
  }
});

app.registerExtension({
  name: "h3-kiln.models",
  afterConfigureGraph: askAgain,
  refreshComboInNodes: askAgain,
  setup() {
    api.addEventListener("execution_start", askAgain); // the files may have come
  },
});
