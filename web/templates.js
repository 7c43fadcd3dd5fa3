// What the templates need of the frontend that opens them.
import { app } from "../../scripts/app.js";
import { rootGraph } from "./frontend.js";

const FONT_SIZE = "--comfy-textarea-font-size";
const READ_ME_SIZE = "16px"; // the frontend's own 10 cannot be read with a whole graph on screen
const readMeStyle = document.head.appendChild(document.createElement("style"));

function savedNodes(workflow) {
  const graphs = [workflow, ...(workflow.definitions?.subgraphs ?? [])];
  return graphs.flatMap((graph) => graph.nodes ?? []);
}

// The templates of 0.1 and 0.2 had null for all that was unset. It survives saving, and makes pasting a node fail.
function dropNulls(node) {
  const slots = [...(node.inputs ?? []), ...(node.outputs ?? [])];
  for (const part of [node, ...slots]) {
    for (const [key, value] of Object.entries(part)) {
      if (value === null && key !== "link" && key !== "links") delete part[key];
    }
  }
}

// A template can name a successor for a node that newer ComfyUIs deprecate. It takes the node's links, by their
// names, and its own defaults.
function useSuccessor(node) {
  const type = node.properties?.h3_kiln_successor;
  if (!type) return;
  delete node.properties.h3_kiln_successor; // a saved copy may hold the user's settings, so it is never swapped
  if (!(type in LiteGraph.registered_node_types)) return;
  const graph = node.graph;
  const successor = graph.add(LiteGraph.createNode(type));
  successor.pos = [...node.pos];
  successor.setSize([node.size[0], successor.computeSize()[1]]);
  node.inputs.forEach(({ name }, slot) => {
    const link = node.getInputLink(slot);
    if (link) node.getInputNode(slot).connect(link.origin_slot, successor, name);
  });
  for (const link of [...graph.links.values()]) {
    if (link.origin_id !== node.id) continue;
    successor.connect(link.origin_slot, graph.getNodeById(link.target_id), link.target_slot);
  }
  graph.remove(node);
}

// A classic node has the text's element. In Nodes 2.0 it comes and goes, so a rule finds it.
function enlargeReadMe() {
  const readMes = rootGraph().nodes.filter((node) => node.properties?.h3_kiln_read_me);
  for (const node of readMes) node.widgets[0].element?.style.setProperty(FONT_SIZE, READ_ME_SIZE);
  const selectors = readMes.map(({ id }) => `[data-node-id="${CSS.escape(id)}"] .widget-markdown`);
  readMeStyle.textContent = selectors.map((selector) => `${selector} { ${FONT_SIZE}: ${READ_ME_SIZE} }`).join("\n");
}

app.registerExtension({
  name: "h3-kiln.templates",
  beforeConfigureGraph(workflow) {
    const nodes = savedNodes(workflow);
    if (nodes.some((node) => node.type?.startsWith("H3Kiln"))) nodes.forEach(dropNulls);
  },
  afterConfigureGraph() {
    [...rootGraph().nodes].forEach(useSuccessor);
    enlargeReadMe();
  },
  afterLoadGraph: enlargeReadMe, // newer frontends change tabs without configuring
});
