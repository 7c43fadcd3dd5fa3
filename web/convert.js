// The menu entry that moves a workflow for ComfyUI's built-in nodes to the pack's loaders.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";

const COMMAND = "h3-kiln.convert";
const LABEL = "Convert to H3 Kiln";

async function convert() {
  const body = JSON.stringify((app.rootGraph ?? app.graph).serialize());
  const { workflow, notes, error } = await (await api.fetchApi("/h3-kiln/convert", { method: "POST", body })).json();
  if (workflow) {
    delete workflow.id; // it opens in a tab of its own, and the original stays
    await app.loadGraphData(workflow);
  }
  const detail = error?.message ?? notes.join("\n");
  app.extensionManager.toast.add({ severity: error ? "error" : "success", summary: LABEL, detail });
}

app.registerExtension({
  name: COMMAND,
  commands: [{ id: COMMAND, label: LABEL, function: convert }],
  menuCommands: [{ path: ["Edit"], commands: [COMMAND] }],
  getCanvasMenuItems: () => [null, { content: LABEL, callback: convert }],
});
