// Shows what an H3 Kiln node reports, as plain text on the node: its stage while it works, then its results (canvas,
// precision, tokens, warnings) or its error, which ComfyUI itself keeps two clicks away.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";

const NAME = "h3_kiln_notes";
const LINE = 15;
const PADDING = 24;
const MOST_LINES = 14;

function makeWidget(node) {
  const box = document.createElement("textarea");
  box.readOnly = true;
  box.className = "h3-kiln-notes";
  box.setAttribute("aria-label", "Notes from the last run");
  box.style.cssText = `font: 11px/${LINE}px sans-serif; background: none;
    border: none; outline: none; resize: none; padding: 0 4px;`;
  const widget = node.addDOMWidget(NAME, NAME, box, {
    serialize: false, // out of the prompt
    getMinHeight: () => widget.lines * LINE + PADDING,
    getMaxHeight: () => widget.lines * LINE + PADDING,
  });
  widget.lines = 1;
  widget.serialize = false; // out of the saved workflow
  return widget;
}

// The box is not laid out until the next frame, so its wrapping is worked out here.
function countLines(text, width) {
  const ruler = document.createElement("canvas").getContext("2d");
  ruler.font = "11px sans-serif";
  const wraps = (line) => Math.max(1, Math.ceil(ruler.measureText(line).width / (0.92 * width)));
  return text.split("\n").reduce((sum, line) => sum + wraps(line), 0);
}

// An id such as "7:3" is node 3 inside the subgraph of node 7.
function findNode(id) {
  const top = { subgraph: app.rootGraph ?? app.graph };
  const node = String(id).split(":").reduce((outer, part) => outer?.subgraph?.getNodeById(part), top);
  return node?.type.startsWith("H3Kiln") ? node : undefined;
}

function show(node, text, failed = false) {
  const widget = node && (node.widgets?.find((each) => each.name === NAME) ?? (text && makeWidget(node)));
  if (!widget) return;
  widget.element.value = text;
  widget.element.style.color = failed ? "var(--error-text, #f66)" : "var(--descrip-text, #aaa)";
  widget.lines = Math.min(MOST_LINES, countLines(text, node.size[0] - 28));
  node.setSize([node.size[0], Math.max(node.size[1], node.computeSize()[1])]);
  node.setDirtyCanvas(true, true);
}

app.registerExtension({
  name: "h3-kiln.notes",
  setup() {
    const on = (event, handle) => api.addEventListener(event, ({ detail }) => handle(detail));
    on("executing", (id) => show(findNode(id), ""));
    on("h3-kiln.progress", ({ node, text }) => show(findNode(node), text));
    on("execution_interrupted", ({ node_id }) => show(findNode(node_id), ""));
    on("execution_error", ({ node_id, exception_message }) => show(findNode(node_id), exception_message.trim(), true));
  },
  beforeRegisterNodeDef(nodeType, nodeData) {
    if (!nodeData.name.startsWith("H3Kiln")) return;
    const onExecuted = nodeType.prototype.onExecuted;
    nodeType.prototype.onExecuted = function (output) {
      onExecuted?.apply(this, arguments);
      show(this, [output?.text ?? []].flat().join("\n"));
    };
  },
});
