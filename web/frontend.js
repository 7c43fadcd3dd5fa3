// What the pack's scripts need to know about ComfyUI's frontend.
import { app } from "../../scripts/app.js";

export const rootGraph = () => app.rootGraph ?? app.graph;
export const workflows = () => app.extensionManager.workflow;
export const redraw = () => app.canvas.setDirty(true, false);

// One of the frontend's stores. They are not public, so callers must do without one, or without its methods.
export const store = (name) => app.extensionManager._p?._s?.get(name);

// Every node with its place: {id, node, parent}. The id "7:3" is node 3 in the subgraph of node 7, its parent.
export function* allPlaces(graph = rootGraph(), parent = undefined) {
  for (const node of graph.nodes) {
    const id = parent ? `${parent.id}:${node.id}` : String(node.id);
    const place = { id, node, parent };
    yield place;
    if (node.subgraph) yield* allPlaces(node.subgraph, place);
  }
}

// Neither muted nor bypassed.
export function willRun({ node, parent }) {
  return node.mode === LiteGraph.ALWAYS && (!parent || willRun(parent));
}

export function linkTo(node, name) {
  const slot = node.findInputSlot(name);
  // Not getInputLink, which on a subgraph's node looks up an output of that number, and may throw.
  return node.graph.links.get(node.inputs[slot]?.link);
}

// The widget that sets an input. It may be on a subgraph's outer node, and there is none if another node sets it.
export function widgetOf({ node, parent }, name) {
  const link = linkTo(node, name);
  if (!link) return node.widgets?.find((widget) => widget.name === name);
  const fromOutside = parent && String(link.origin_id) === String(node.graph.inputNode.id);
  return fromOutside ? widgetOf(parent, node.graph.inputs[link.origin_slot].name) : undefined;
}

// Makes changes of the form {place, name, value} as one step of undo, and lists them for the user.
export function change(changes) {
  const lines = [];
  app.canvas.emitBeforeChange();
  for (const { place, name, value } of pending(changes)) {
    const widget = widgetOf(place, name);
    widget.value = value;
    widget.callback?.(value);
    lines.push(`${place.node.title}: ${name} is now ${value}`);
  }
  app.canvas.emitAfterChange();
  app.extensionManager.toast.add({ severity: "info", summary: "H3 Kiln", detail: lines.join("\n"), life: 8000 });
  redraw();
}

// Those of the changes that can be made, and would make a difference.
export function pending(changes) {
  return changes.filter(({ place, name, value }) => {
    const widget = widgetOf(place, name);
    return widget && widget.value !== value;
  });
}
