// Runs in ComfyUI's page, for templates.py: builds a graph of template_graphs.py, lays it out, and returns it as JSON.
async ({ nodes, columns }) => {
  const WIDTH = { 4: 330, 5: 270, 6: 250 }[columns.length];
  const COLUMN_GAP = 52;
  const TITLE = LiteGraph.NODE_TITLE_HEIGHT;
  const ROW_GAP = 34; // above each title, for the badge and for wires that pass
  const HEADROOM = 60; // under the Read me, for two wires
  const READ_ME_HEIGHT = 92;
  const SCREEN = { left: 76, top: 112, width: 1346, height: 770 }; // what the toolbars leave of 1440x900
  const HEIGHTS = {
    CLIPTextEncode: 130,
    H3KilnLoadPhoto: 340,
    H3KilnSave: 430,
    LoadImage: 290,
    PreviewAny: 170,
    PrimitiveStringMultiline: 130,
    StringConcatenate: 400,
  };
  const TYPED_PROMPT_HEIGHT = 250;
  // Room under a node for its note or preview, and for its greater height in Nodes 2.0.
  const ROOM = {
    H3KilnEncode: 90,
    H3KilnEncoderLoader: 190,
    H3KilnLoadFromFolder: 160,
    H3KilnSampler: 130,
    H3KilnTransformerLoader: 60,
  };
  const USUAL_ROOM = 36;

  const graph = app.graph;

  // The frontend names this widget after its default, if that is not "randomize".
  const nameOf = (widget) => (widget.name === "increment" ? "control_after_generate" : widget.name);

  // A node with growing inputs rearranges them over the next frames.
  async function settle() {
    for (let frame = 0; frame < 3; frame++) await new Promise(requestAnimationFrame);
  }

  async function build(spec) {
    const node = graph.add(LiteGraph.createNode(spec.type, spec.title ?? undefined));
    Object.assign(node.properties, spec.properties);
    for (const [name, value] of Object.entries(spec.values)) {
      node.widgets.find((widget) => nameOf(widget) === name).value = value;
    }
    if (Object.keys(spec.links).some((name) => name.includes("."))) await settle();
    for (const [name, [origin, slot]] of Object.entries(spec.links)) {
      const link = graph.getNodeById(origin).connect(slot, node, node.findInputSlot(name));
      if (!link) throw Error(`${spec.type} cannot take ${name}`);
      if (name.includes(".")) await settle();
    }
  }

  function heightOf(node) {
    const hasTypedPrompt = node.type === "H3KilnEncode" && "prompt" in nodes[node.id - 1].values;
    return Math.max(node.computeSize()[1], hasTypedPrompt ? TYPED_PROMPT_HEIGHT : (HEIGHTS[node.type] ?? 0));
  }

  const leftOf = (column) => column * (WIDTH + COLUMN_GAP);
  const columnOf = (id) => columns.findIndex((column) => column.includes(Number(id)));

  // Returns what the column occupies, as [top, bottom] for each node.
  function stack(ids, column) {
    let top = TITLE + READ_ME_HEIGHT + HEADROOM;
    return ids.map((id) => {
      const node = graph.getNodeById(id);
      node.pos = [leftOf(column), top + TITLE];
      node.setSize([WIDTH, heightOf(node)]);
      const span = [top, top + TITLE + node.size[1] + (ROOM[node.type] ?? USUAL_ROOM)];
      top = span[1] + ROW_GAP;
      return span;
    });
  }

  // Leads a wire past the columns that it skips, at the free height that makes it shortest.
  function route(link, occupied) {
    const first = columnOf(link.origin_id) + 1;
    const last = columnOf(link.target_id) - 1;
    if (first > last) return;
    const skipped = occupied.slice(first, last + 1);
    const from = graph.getNodeById(link.origin_id).getOutputPos(link.origin_slot)[1];
    const to = graph.getNodeById(link.target_id).getInputPos(link.target_slot)[1];
    const heights = Array.from({ length: 600 }, (_, step) => TITLE + READ_ME_HEIGHT + 14 + 2 * step);
    const free = heights.filter((y) => skipped.flat().every(([top, bottom]) => y < top - 24 || y > bottom));
    const detour = (y) => Math.abs(y - from) + Math.abs(y - to);
    const [y] = free.sort((one, other) => detour(one) - detour(other));
    for (const spans of skipped) spans.push([y + 6, y + 18]);
    graph.createReroute([leftOf(first) - COLUMN_GAP / 2, y], link);
    graph.createReroute([leftOf(last) + WIDTH + COLUMN_GAP / 2, y], link);
  }

  graph.clear();
  graph.id = crypto.randomUUID(); // the frontend remembers widget values by graph and node id
  for (const spec of nodes) await build(spec);

  const occupied = columns.map(stack);
  const width = leftOf(columns.length) - COLUMN_GAP;
  const readMe = graph.nodes.find((node) => node.type === "MarkdownNote");
  readMe.pos = [0, TITLE];
  readMe.setSize([width, READ_ME_HEIGHT]);
  app.canvas.draw(true, true); // which places the widgets' sockets
  for (const link of [...graph.links.values()]) route(link, occupied);

  const height = Math.max(...occupied.flat().map(([, bottom]) => bottom));
  const scale = Math.floor(100 * Math.min(1, SCREEN.width / width, SCREEN.height / height)) / 100;
  const { workflow, output } = await app.graphToPrompt();
  const { reroutes, linkExtensions } = workflow.extra;
  const offset = [Math.round(SCREEN.left / scale), Math.round(SCREEN.top / scale)];
  workflow.extra = { ds: { scale, offset }, reroutes, linkExtensions };
  delete workflow.id;
  return JSON.stringify({ workflow, output }); // here, or all that is undefined would arrive as null
};
