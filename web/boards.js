// A board holds what one open workflow's runs have reported. It outlives an undo, a change of tab, Save As and a
// reload, and is never part of the workflow.
import { app } from "../../scripts/app.js";
import { redraw, rootGraph, workflows } from "./frontend.js";

const STORAGE_KEY = "h3-kiln.boards";

// By the workflow's path, since two tabs can hold graphs with one id.
const boards = new Map(JSON.parse(sessionStorage.getItem(STORAGE_KEY)) ?? []);

export const allBoards = () => [...boards.values()];

// A path is used again after its tab is closed, so a board also knows its graph's id.
export function boardFor(path, graphId) {
  if (boards.get(path)?.graphId !== graphId) {
    boards.set(path, {
      graphId,
      jobs: {}, // whether each has ended, by its id
      lastQueued: "", // the job of the latest Run
      types: {}, // of the nodes in that job, by id
      notes: {}, // by node id
      pictures: {}, // how each Encode was wired when its prompt was written, by node id
    });
  }
  return boards.get(path);
}

// There is none in the moment between two workflows.
export function activeBoard() {
  const workflow = workflows().activeWorkflow;
  const graphId = rootGraph().id;
  if (!workflow) return undefined;
  const settled = workflow.activeState?.id === graphId || boards.get(workflow.path)?.graphId === graphId;
  return settled ? boardFor(workflow.path, graphId) : undefined;
}

export function workflowOf(board) {
  return workflows().openWorkflows.find((workflow) => boards.get(workflow.path) === board);
}

function followToNewPath({ name, args, after }) {
  if (name !== "renameWorkflow" && name !== "saveAs") return;
  const [workflow, newPath] = args;
  const oldPath = workflow.path;
  const board = boards.get(oldPath);
  if (!board) return;
  after((result) => {
    if (name === "saveAs") {
      boards.set(newPath, { ...structuredClone(board), graphId: JSON.parse(result.content).id });
    } else {
      boards.delete(oldPath);
      boards.set(workflow.path, board); // still the old one, if the name was refused
    }
    redraw();
  });
}

function keepForReload() {
  const open = [...boards].filter(([, board]) => workflowOf(board));
  sessionStorage.setItem(STORAGE_KEY, JSON.stringify(open));
}

app.registerExtension({
  name: "h3-kiln.boards",
  setup() {
    workflows().$onAction(followToNewPath, true);
    addEventListener("pagehide", keepForReload);
  },
});
