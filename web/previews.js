// Takes the blurred preview off a Sampler when its job ends. The frontend would leave it beside the real picture.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { allPlaces, redraw, store } from "./frontend.js";

const SAMPLERS = ["H3KilnSampler", "H3KilnListSampler"];
const PREVIEW_WIDGET = "$$canvas-image-preview";
const SETTLE_MS = 1000; // the frontend revokes a preview late, and may still be loading the last one

const heights = new WeakMap(); // of each node, before a preview made it grow
let timer;

const samplers = () => [...allPlaces()].filter(({ node }) => SAMPLERS.includes(node.type));

const previewWidget = (node) => node.widgets.find(({ name }) => name === PREVIEW_WIDGET);

function noteHeights() {
  for (const { node } of samplers()) if (!previewWidget(node)) heights.set(node, node.size[1]);
}

function revoke() {
  for (const { id } of samplers()) store("nodeOutput")?.revokePreviewsByExecutionId?.(id);
  clearTimeout(timer);
  timer = setTimeout(undraw, SETTLE_MS);
}

// A classic node keeps its own copy.
function undraw() {
  for (const { node } of samplers()) {
    node.imgs = undefined;
    const widget = previewWidget(node);
    if (!widget) continue;
    node.removeWidget(widget);
    if (heights.has(node)) node.setSize([node.size[0], heights.get(node)]);
  }
  redraw();
}

app.registerExtension({
  name: "h3-kiln.previews",
  // The job may have ended while another tab was open. Which of these a change of tab calls depends on the frontend.
  afterConfigureGraph: revoke,
  afterLoadGraph: revoke,
  setup() {
    api.addEventListener("execution_start", noteHeights);
    for (const event of ["execution_success", "execution_error", "execution_interrupted"]) {
      api.addEventListener(event, revoke);
    }
  },
});
