// Before Run, a loader says that its model is missing, and offers the files that are installed.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { allNodes, show } from "./notes.js";

const KINDS = { H3KilnEncoderLoader: "encoder", H3KilnTransformerLoader: "transformer", H3KilnVAELoader: "vae" };
const widgetOf = (node, name) => node.widgets.find((widget) => widget.name === name);
const present = () => new Set([...allNodes()].map(([, node]) => node));
let timer;
let latest;

async function missing(node) {
  if (node.inputs.some((input) => input.name === "model" && input.link != null)) return undefined;
  const query = new URLSearchParams({ [KINDS[node.type]]: widgetOf(node, "model").value ?? "" });
  return (await (await api.fetchApi(`/h3-kiln/missing?${query}`)).json())[KINDS[node.type]];
}

function swap(offers) {
  const changes = offers.flatMap(([node, name]) =>
    // A quantised file runs only as it is stored.
    Object.entries({ model: name, precision: "auto" }).flatMap(([input, value]) => {
      const widget = widgetOf(node, input);
      if (!widget || widget.value === value) return [];
      const change = `${node.title}: ${widget.value} is now ${value}`;
      widget.value = value;
      widget.callback?.(value);
      return [change];
    }),
  );
  app.extensionManager.workflow.activeWorkflow?.changeTracker?.checkState?.();
  app.extensionManager.toast.add({ severity: "info", summary: "H3 Kiln", detail: changes.join("\n"), life: 15000 });
}

async function check() {
  const loaders = [...present()].filter((node) => node.type in KINDS);
  const asked = (latest = Promise.all(loaders.map(missing)));
  const answers = await asked;
  const still = present(); // a note on a node that has gone would float over the next workflow
  if (asked !== latest) return;
  if (!loaders.every((node) => still.has(node))) return checkSoon();
  const offers = loaders.map((node, index) => [node, answers[index]?.installed[0]]).filter(([, name]) => name);
  loaders.forEach((node, index) => {
    const answer = answers[index];
    if (!answer && !node.h3KilnMissing) return;
    node.h3KilnMissing = Boolean(answer);
    if (!answer) return show(node);
    const here = answer.installed.length ? `Installed: ${answer.installed.join(", ")}` : "To try the nodes, choose miniature.";
    const action = answer.installed.length ? { label: "Use the installed files", run: () => swap(offers) } : undefined;
    show(node, { text: `This model is not on this machine. ${answer.download}${here}`, failed: true, action });
  });
}

function checkSoon() {
  clearTimeout(timer);
  timer = setTimeout(check, 100);
}

app.registerExtension({
  name: "h3-kiln.models",
  afterConfigureGraph: checkSoon,
  refreshComboInNodes: checkSoon,
  setup() {
    api.addEventListener("execution_start", checkSoon); // the files may have come, or a script may have set the names
  },
  nodeCreated(node) {
    if (!(node.comfyClass in KINDS)) return;
    checkSoon();
    const widget = widgetOf(node, "model");
    const callback = widget.callback;
    widget.callback = function (...values) {
      checkSoon();
      return callback?.apply(this, values);
    };
  },
});
