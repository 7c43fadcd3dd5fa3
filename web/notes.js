// Shows what H3 Kiln reports as plain text on the node: its stage while it works, then its results or its error.
// Core's own text on a node will not do: it is read as HTML, which drops <Picture 1>, and goes when the run ends.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";

const NAME = "h3_kiln_notes";
const LINE = 15;
const MOST_LINES = 16;

const notes = new Map(); // by workflow id, then by execution id. They outlive a tab switch and an undo.
const owners = new Map(); // workflow ids, by prompt id
const ourNodes = new Map(); // execution ids, by workflow id
let queueing; // the workflow whose prompt has no id yet: a quick run's first messages come before that

export const rootGraph = () => app.rootGraph ?? app.graph;

// An execution id such as "7:3" is node 3 inside the subgraph of node 7.
export function* allNodes(graph = rootGraph(), prefix = "") {
  for (const node of graph.nodes) {
    yield [`${prefix}${node.id}`, node];
    if (node.subgraph) yield* allNodes(node.subgraph, `${prefix}${node.id}:`);
  }
}

function addWidget(node) {
  const box = document.createElement("div");
  box.className = "h3-kiln-notes";
  box.setAttribute("role", "status");
  box.style.cssText = "white-space: pre-wrap; overflow-wrap: anywhere; overflow-y: auto; user-select: text;";
  const height = () => (box.dataset.height ? Number(box.dataset.height) + 20 : 0);
  const options = { serialize: false, hideInPanel: true, getMinHeight: height, getMaxHeight: height };
  const widget = node.addDOMWidget(NAME, NAME, box, options);
  widget.serialize = false; // the option keeps it out of the prompt, and this out of the saved workflow
  return widget;
}

// The box is not laid out until the next frame, so a copy is measured.
function measure(box, width) {
  const copy = document.body.appendChild(box.cloneNode(true));
  copy.style.cssText += `position: fixed; visibility: hidden; width: ${width}px; height: auto; min-height: 0;`;
  const height = copy.scrollHeight;
  copy.remove();
  return Math.min(height, MOST_LINES * LINE);
}

// A note is {text, failed, action: {label, run}}.
export function show(node, { text = "", failed = false, action } = {}) {
  const box = (node.widgets?.find((each) => each.name === NAME) ?? (text && addWidget(node))).element;
  if (!box) return;
  const table = node.type === "H3KilnStatus";
  box.textContent = text;
  box.style.font = `11px/${LINE}px ${table ? "monospace" : "sans-serif"}`;
  box.style.color = failed ? "var(--error-text, #f66)" : "var(--descrip-text, #aaa)";
  if (action) {
    const button = Object.assign(document.createElement("button"), { textContent: action.label, onclick: action.run });
    button.style.cssText = "display: block; margin-bottom: 4px; font: inherit; cursor: pointer;";
    button.onpointerdown = (event) => event.stopPropagation(); // or Nodes 2.0 starts to drag the node
    box.prepend(button);
  }
  const width = Math.max(node.size[0], table ? 520 : 0);
  box.dataset.height = text ? measure(box, width - 28) : "";
  box.style.minHeight = `${box.dataset.height || 0}px`;
  box.style.maxHeight = `${MOST_LINES * LINE}px`;
  node.setSize([width, Math.max(node.size[1], node.computeSize()[1])]);
  node.setDirtyCanvas(true, true);
}

export function keep(workflow, id, note) {
  if (!notes.has(workflow)) notes.set(workflow, new Map());
  const node = workflow === rootGraph().id && new Map(allNodes()).get(String(id));
  notes.get(workflow).set(String(id), note);
  if (node) show(node, note);
}

app.registerExtension({
  name: "h3-kiln.notes",
  setup() {
    const queuePrompt = api.queuePrompt;
    api.queuePrompt = async function (number, data, ...rest) {
      const workflow = (queueing = data?.workflow?.id);
      const ours = Object.keys(data?.output ?? {}).filter((id) => data.output[id].class_type?.startsWith("H3Kiln"));
      ourNodes.set(workflow, new Set(ours));
      const reply = await queuePrompt.call(this, number, data, ...rest);
      owners.set(reply?.prompt_id, workflow);
      return reply;
    };
    const on = (event, handle) =>
      api.addEventListener(event, ({ detail }) => handle(owners.get(detail.prompt_id) ?? queueing, detail));
    on("h3-kiln.progress", (workflow, { node, text }) => keep(workflow, node, { text }));
    on("execution_interrupted", (workflow, { node_id }) => keep(workflow, node_id, {}));
    on("executed", (workflow, { node, output }) => {
      if (ourNodes.get(workflow)?.has(node)) keep(workflow, node, { text: [output?.text ?? []].flat().join("\n") });
    });
    on("execution_error", (workflow, { node_id, node_type, exception_message }) => {
      if (node_type?.startsWith("H3Kiln")) keep(workflow, node_id, { text: exception_message.trim(), failed: true });
    });
    // What runs again starts with no note.
    on("execution_cached", (workflow, { nodes }) => {
      for (const id of notes.get(workflow)?.keys() ?? []) if (!nodes.includes(id)) keep(workflow, id, {});
    });
  },
  afterConfigureGraph() {
    for (const [id, node] of allNodes()) show(node, notes.get(rootGraph().id)?.get(id));
  },
});
