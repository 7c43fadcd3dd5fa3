// Deleting a picture's link makes the frontend move the later ones up. Encode says so if its prompt names one of them,
// until the next Run or until the links are as they were.
import { activeBoard } from "./boards.js";
import { widgetOf } from "./frontend.js";
import { addSource } from "./notes.js";

const GIVE_ONE_PICTURE = ["LoadImage", "H3KilnLoadPhoto", "H3KilnLoadFromFolder"];

function givesOnePicture(node) {
  if (node?.type === "H3KilnReference") return givesOnePicture(node.getInputNode(0));
  return GIVE_ONE_PICTURE.includes(node?.type);
}

// For each wired socket, its link and how many pictures that carries, where the graph alone tells.
function wiringOf(node) {
  const wiring = [];
  node.inputs.forEach((input, slot) => {
    const link = input.name.startsWith("images.") && node.getInputLink(slot);
    if (link) wiring.push({ link: link.id, count: givesOnePicture(node.getInputNode(slot)) ? 1 : null });
  });
  return wiring;
}

// By link: {first, count, after}. Past a batch of unknown size, `first` is NaN. `after` names the links before it.
function numbering(wiring, counted) {
  const numbers = new Map();
  let first = 1;
  for (const { link, count } of wiring) {
    const pictures = counted[link] ?? count ?? NaN;
    numbers.set(link, { first, count: pictures, after: [...numbers.keys()].sort().join() });
    first += pictures;
  }
  return numbers;
}

function label(first, count) {
  if (Number.isNaN(count)) return `<Picture ${first}> onwards`;
  return count === 1 ? `<Picture ${first}>` : `<Picture ${first}> to <Picture ${first + count - 1}>`;
}

// The numbers that the prompt names. One that comes from another node may name any.
function namedNumbers(place) {
  const prompt = widgetOf(place, "prompt")?.value;
  if (prompt === undefined) return undefined;
  return [...String(prompt).matchAll(/< ?picture ?(\d+) ?>/gi)].map((match) => Number(match[1]));
}

function moves(before, now, named) {
  const isNamed = (first, count) => named?.some((number) => number >= first && !(number >= first + count)) ?? true;
  const found = [];
  for (const [index, [link, { first, count, after }]] of [...now].entries()) {
    const old = before.get(link);
    if (!old || old.after === after || old.first === first) continue;
    if (Number.isNaN(old.first + first)) {
      if (named?.length !== 0) found.push(`image_${index + 1} has moved past a batch, so its number may be new`);
    } else if (isNamed(old.first, count) || isNamed(first, count)) {
      found.push(`${label(old.first, count)} is now ${label(first, count)}`);
    }
  }
  return found;
}

// Encode reports how many pictures each socket had, which is the only way to know a batch's size.
function learnCounts(state, counts) {
  if (counts?.length !== state.queued.length) return;
  state.queued.forEach(({ link }, index) => (state.counted[link] = counts[index]));
}

addSource(function* renumbering(places) {
  const board = activeBoard();
  for (const place of board ? places : []) {
    if (place.node.type !== "H3KilnEncode") continue;
    const wiring = wiringOf(place.node);
    const state = (board.pictures[place.id] ??= { job: "", written: wiring, queued: [], counted: {} });
    if (state.job !== board.lastQueued) {
      Object.assign(state, { job: board.lastQueued, written: wiring, queued: wiring });
    }
    if (board.jobs[state.job]) learnCounts(state, board.notes[place.id]?.pictures);

    const found = moves(numbering(state.written, state.counted), numbering(wiring, state.counted), namedNumbers(place));
    if (found.length) yield [place, { text: `${found.join(". ")}. Check the prompt.`, level: "warning" }];
    else state.written = wiring;
  }
});
