// Turns the server's messages about a job into notes on the board of the workflow that queued it.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { activeBoard, allBoards, boardFor, workflowOf } from "./boards.js";
import { redraw, store, workflows } from "./frontend.js";
import { addSource } from "./notes.js";

let queueing = 0; // how many jobs have been sent and have no id yet
let early = []; // a quick job's first messages come before its id does
let fault; // the latest message that blames another node than the one that fails
const interrupted = new Set(); // the jobs that were under way when the page was reloaded

function setNote(board, id, note) {
  if (note?.text) board.notes[id] = note;
  else delete board.notes[id];
}

function dropNotes(board, unwanted) {
  for (const [id, note] of Object.entries(board.notes)) if (unwanted(note, id)) delete board.notes[id];
}

const HANDLERS = {
  "h3-kiln.progress"(board, { node, text, warned }) {
    setNote(board, node, { text, level: warned ? "warning" : "info" });
  },
  // A folder's run goes on in jobs that the server queues itself.
  "h3-kiln.follows"(board, { prompt_id, next }) {
    for (const job of [prompt_id, next]) {
      if (!job || job in board.jobs) continue;
      board.jobs[job] = false;
      const workflow = workflowOf(board);
      if (workflow) store("execution")?.registerJobOwner?.(job, workflow); // or Save Image would not show its pictures
    }
  },
  execution_cached(board, { nodes }) {
    dropNotes(board, (note, id) => note.level === "error" || !nodes.includes(id));
  },
  executed(board, { node, output }) {
    if (!board.types[node]?.startsWith("H3Kiln")) return;
    const text = [output?.text ?? []].flat().join("\n");
    setNote(board, node, { text, level: output?.warnings?.length ? "warning" : "info", pictures: output?.pictures });
  },
  execution_success(board, { prompt_id }) {
    board.jobs[prompt_id] = true;
  },
  execution_interrupted(board, { prompt_id, node_id }) {
    board.jobs[prompt_id] = true;
    setNote(board, node_id, undefined);
  },
  execution_error(board, { prompt_id, node_id, node_type, exception_message }) {
    board.jobs[prompt_id] = true;
    if (fault?.prompt_id === prompt_id) setNote(board, fault.node, undefined);
    if (node_type?.startsWith("H3Kiln")) setNote(board, node_id, { text: exception_message.trim(), level: "error" });
  },
};

function receive(event, detail) {
  const job = detail.first ?? detail.prompt_id;
  const owners = allBoards().filter((board) => job in board.jobs);
  if (!owners.length && queueing) early.push([event, detail]);
  for (const board of owners) HANDLERS[event](board, detail);
  if (owners.length) redraw();
}

// ComfyUI blames the node that raised an error. The message is corrected before it is dispatched, since no listener of
// ours could run before ComfyUI's own.
function moveBlame() {
  const dispatch = api.dispatchCustomEvent;
  api.dispatchCustomEvent = function (event, detail) {
    if (event === "execution_error" && fault && fault.prompt_id === detail.prompt_id) {
      detail = { ...detail, node_id: fault.source, node_type: fault.source_type };
    }
    return dispatch.call(this, event, detail);
  };
}

function watchQueueing() {
  const queuePrompt = api.queuePrompt;
  api.queuePrompt = async function (number, data, ...rest) {
    const board = boardFor(workflows().activeWorkflow?.path, data?.workflow?.id);
    dropNotes(board, (note) => note.level === "error");
    board.types = {};
    for (const [id, node] of Object.entries(data?.output ?? {})) board.types[id] = node.class_type;
    queueing += 1;
    try {
      const reply = await queuePrompt.call(this, number, data, ...rest);
      board.jobs[reply.prompt_id] = false;
      board.lastQueued = reply.prompt_id;
      return reply;
    } finally {
      queueing -= 1;
      const messages = early;
      early = [];
      for (const [event, detail] of messages) receive(event, detail);
      redraw();
    }
  };
}

// Messages sent during a reload are lost, so the jobs of that time are read from the history as they end.
async function catchUp() {
  for (const job of interrupted) {
    const reply = await api.fetchApi(`/history/${job}`);
    const entry = reply.ok && (await reply.json())[job];
    if (entry && interrupted.delete(job)) replay(job, entry);
  }
}

function replay(job, { status, outputs }) {
  const messages = status.messages.filter(([event]) => event in HANDLERS);
  const [ending, endingDetail] = messages.pop();
  for (const [event, detail] of messages) receive(event, detail);
  for (const [node, output] of Object.entries(outputs)) receive("executed", { prompt_id: job, node, output });
  receive(ending, endingDetail);
}

// A job that starts now is followed from its start, and its notes must not give way to an earlier job's.
function stopCatchingUp({ detail }) {
  if (allBoards().some((board) => detail.prompt_id in board.jobs)) interrupted.clear();
}

addSource(function* runNotes(places) {
  const board = activeBoard();
  for (const place of board ? places : []) {
    const note = board.notes[place.id];
    if (note && board.types[place.id] === place.node.comfyClass) yield [place, note];
  }
});

app.registerExtension({
  name: "h3-kiln.runs",
  setup() {
    watchQueueing();
    for (const event of Object.keys(HANDLERS)) api.addEventListener(event, ({ detail }) => receive(event, detail));
    api.addEventListener("h3-kiln.fault", ({ detail }) => (fault = detail));
    moveBlame();

    for (const board of allBoards()) {
      for (const [job, ended] of Object.entries(board.jobs)) if (!ended) interrupted.add(job);
    }
    api.addEventListener("status", catchUp); // sent whenever a job enters the history
    api.addEventListener("execution_start", stopCatchingUp);
    catchUp();
  },
});
