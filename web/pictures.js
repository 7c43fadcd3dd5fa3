// Deleting a picture's link makes the frontend move the later ones up. Encode says so if its prompt names one of them.
import { app } from "../../scripts/app.js";
import { allNodes, keep, rootGraph } from "./notes.js";

// By socket number, where each picture comes from.
function sources(node) {
  const wired = node.inputs.map((input, slot) => [input.name.match(/^images\.image_(\d+)$/), node.getInputLink(slot)]);
  return new Map(wired.filter(([name, link]) => name && link).map(([name, link]) => [Number(name[1]), link.id]));
}

function compare(node) {
  if (!node.graph) return;
  const [before, now] = [node.h3KilnSources ?? new Map(), sources(node)];
  node.h3KilnSources = now;
  const prompt = node.widgets.find((widget) => widget.name === "prompt").value;
  const linked = node.inputs.some((input) => input.name === "prompt" && input.link != null);
  const named = (number) => linked || new RegExp(`< ?picture ?${number} ?>`, "i").test(prompt);
  const moves = [...now]
    .map(([number, link]) => [[...before].find(([, old]) => old === link)?.[0], number])
    .filter(([old, number]) => old && old !== number && (named(old) || named(number)));
  if (!moves.length) return;
  const text = `Warning: ${moves.map(([old, number]) => `<Picture ${old}> is now <Picture ${number}>`).join(", ")}. Check the prompt.`;
  for (const [id, each] of allNodes()) if (each === node) keep(rootGraph().id, id, { text, failed: true });
  app.extensionManager.toast.add({ severity: "warn", summary: node.title, detail: text, life: 15000 });
}

app.registerExtension({
  name: "h3-kiln.pictures",
  afterConfigureGraph() {
    for (const [, node] of allNodes()) if (node.type === "H3KilnEncode") node.h3KilnSources = sources(node);
  },
  nodeCreated(node) {
    if (node.comfyClass !== "H3KilnEncode") return;
    const onConnectionsChange = node.onConnectionsChange;
    node.onConnectionsChange = function (...details) {
      setTimeout(() => compare(node), 300); // the links move in a later frame, and each move comes here again
      return onConnectionsChange?.apply(this, details);
    };
  },
});
