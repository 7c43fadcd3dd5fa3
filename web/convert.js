// The menu entry that moves a workflow for ComfyUI's built-in nodes to the pack's loaders.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";

const COMMAND = "h3-kiln.convert";
const LABEL = "Convert to H3 Kiln";
const GOOD_NEWS_MS = 15000;

// Only the browser knows them all, since some packs' nodes exist there alone.
function missingTypes(workflow) {
  const subgraphs = workflow.definitions?.subgraphs ?? [];
  const types = new Set([workflow, ...subgraphs].flatMap((graph) => graph.nodes.map((node) => node.type)));
  for (const { id } of subgraphs) types.delete(id);
  return [...types].filter((type) => !(type in LiteGraph.registered_node_types));
}

async function request(workflow) {
  const query = new URLSearchParams(missingTypes(workflow).map((type) => ["missing", type]));
  const reply = await api.fetchApi(`/canvas/h3-kiln/convert?${query}`, {
    method: "POST",
    body: JSON.stringify(workflow),
  });
  const answer = await reply.json().catch(() => ({}));
  if (!reply.ok) throw Error(answer.error?.message ?? `The server answered ${reply.status} ${reply.statusText}.`);
  return answer;
}

// A name that no tab or saved workflow has, or the result would open in that one's place.
function tabName() {
  const { activeWorkflow, workflows } = app.extensionManager.workflow;
  const taken = new Set(workflows.map(({ filename }) => filename));
  const stem = `${activeWorkflow?.filename ?? "Workflow"} (H3 Kiln)`;
  let name = stem;
  for (let number = 2; taken.has(name); number++) name = `${stem} ${number}`;
  return name;
}

async function convert() {
  const { toast } = app.extensionManager;
  try {
    const { workflow, runs, notes } = await request((app.rootGraph ?? app.graph).serialize());
    delete workflow.id; // it opens in a tab of its own, and the original stays
    await app.loadGraphData(workflow, true, true, tabName());
    const [verdict, ...details] = notes;
    const life = runs && details.length === 1 ? GOOD_NEWS_MS : undefined; // what needs reading stays
    toast.add({ severity: runs ? "success" : "warn", summary: verdict, detail: details.join("\n"), life });
  } catch (error) {
    toast.add({ severity: "error", summary: "Not converted", detail: error.message });
  }
}

app.registerExtension({
  name: COMMAND,
  commands: [{ id: COMMAND, label: LABEL, function: convert }],
  menuCommands: [{ path: ["Edit"], commands: [COMMAND] }],
  getCanvasMenuItems: () => [null, { content: LABEL, callback: convert }],
});
