// Draws notes as cards of plain text under their nodes.
// ComfyUI's own text on a node is read as HTML, which drops <Picture 1>, and goes when the run ends. A widget would
// resize the node, which covers its neighbour and counts as a change to the workflow.
import { app } from "../../scripts/app.js";
import { allPlaces } from "./frontend.js";

const LEVELS = ["error", "warning", "info"];
const GAP = 4;
const LEAST_HEIGHT = 10; // enough to point at, which opens the card
const MOST_HEIGHT = 320;
const TABLE_WIDTH = 600;

const sources = [];
const cards = new Map(); // by node
const layer = document.createElement("div");

// A source is given every node's place, and yields [place, note]. It is asked at each frame, so notes are never stale.
// A note is {text, level, actions: [{label, run}]}.
export function addSource(source) {
  sources.push(source);
}

// For each node of the graph on screen, its own notes and those from inside its subgraph.
function notesOnScreen() {
  const places = [...allPlaces()];
  const byNode = new Map();
  for (const source of sources) {
    for (const [place, note] of source(places)) {
      let shown = place;
      while (shown && shown.node.graph !== app.canvas.graph) shown = shown.parent;
      if (!shown) continue;
      const text = shown === place ? note.text : `${place.node.title}: ${note.text}`;
      if (!byNode.has(shown.node)) byNode.set(shown.node, []);
      byNode.get(shown.node).push({ ...note, text });
    }
  }
  return byNode;
}

function newCard() {
  const card = document.createElement("div");
  card.className = "h3-kiln-notes";
  card.setAttribute("role", "status");
  card.addEventListener("wheel", (event) => {
    if (card.scrollHeight > card.clientHeight && !event.ctrlKey) return;
    event.preventDefault();
    app.canvas.processMouseWheel(event);
  });
  return layer.appendChild(card);
}

function fill(card, notes) {
  notes.sort((one, other) => LEVELS.indexOf(one.level) - LEVELS.indexOf(other.level));
  card.actions = notes.flatMap((note) => note.actions ?? []);
  const content = JSON.stringify(notes);
  if (card.content === content) return;
  card.content = content;
  card.dataset.level = notes[0].level;
  card.textContent = notes.map((note) => note.text).join("\n");
  if (!card.actions.length) return;
  const row = document.createElement("div");
  card.actions.forEach(({ label }, index) => {
    const button = row.appendChild(document.createElement("button"));
    button.textContent = label;
    button.onclick = () => card.actions[index].run(); // the latest, since an undo replaces the nodes
  });
  card.prepend(row);
}

// The height that is free from `top` down to the next node, or to a wire that is led past between two reroutes.
function roomBelow(node, left, top, width) {
  let room = MOST_HEIGHT;
  for (const other of node.graph.nodes) {
    const [x, y, otherWidth, otherHeight] = other.boundingRect;
    const inTheWay = other !== node && x < left + width && left < x + otherWidth && top < y + otherHeight;
    if (inTheWay) room = Math.min(room, y - top - GAP);
  }
  for (const { pos, parent } of node.graph.reroutes.values()) {
    const inTheWay = parent && parent.pos[0] < left + width && left < pos[0] && top < pos[1];
    if (inTheWay) room = Math.min(room, pos[1] - top - 3 * GAP);
  }
  return Math.max(room, LEAST_HEIGHT);
}

function position(card, node) {
  const [left, nodeTop, nodeWidth, nodeHeight] = node.boundingRect;
  const top = nodeTop + nodeHeight + GAP;
  const isTable = node.type === "H3KilnStatus";
  const width = isTable ? Math.max(nodeWidth, TABLE_WIDTH) : nodeWidth;
  const { scale, offset } = app.canvas.ds;
  card.classList.toggle("table", isTable);
  card.dataset.node = node.id;
  card.style.width = `${width}px`;
  card.style.transform = `scale(${scale}) translate(${left + offset[0]}px, ${top + offset[1]}px)`;
  card.style.setProperty("--room", `${roomBelow(node, left, top, width)}px`);
}

function draw() {
  const byNode = notesOnScreen();
  for (const [node, card] of cards) {
    if (byNode.has(node)) continue;
    card.remove();
    cards.delete(node);
  }
  for (const [node, notes] of byNode) {
    if (!cards.has(node)) cards.set(node, newCard());
    fill(cards.get(node), notes);
    position(cards.get(node), node);
  }
}

app.registerExtension({
  name: "h3-kiln.notes",
  setup() {
    const styles = document.head.appendChild(document.createElement("link"));
    styles.rel = "stylesheet";
    styles.href = new URL("notes.css", import.meta.url);
    layer.className = "h3-kiln-layer";
    layer.style.setProperty("--most", `${MOST_HEIGHT}px`);
    app.canvas.canvas.after(layer);

    const onDrawForeground = app.canvas.onDrawForeground;
    app.canvas.onDrawForeground = function (...details) {
      onDrawForeground?.apply(this, details);
      draw();
    };
  },
});
