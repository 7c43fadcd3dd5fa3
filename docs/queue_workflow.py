"""Queues one of workflows/api/ on ComfyUI's plain /prompt and saves its pictures. Needs only the standard library.

python docs/queue_workflow.py workflows/api/miniature_demo.json "a green square on a white background"
"""

import argparse
import json
import time
from pathlib import Path
from urllib.error import HTTPError
from urllib.parse import urlencode
from urllib.request import Request, urlopen

parser = argparse.ArgumentParser()
parser.add_argument("workflow", type=Path)
parser.add_argument("prompt")
parser.add_argument("--server", default="http://127.0.0.1:8188")
args = parser.parse_args()


def fetch(path, body=None):
    data = json.dumps(body).encode() if body else None
    try:
        with urlopen(Request(args.server + path, data, {"Content-Type": "application/json"})) as answer:
            return answer.read()
    except HTTPError as error:
        raise SystemExit(f"ComfyUI refused: {error.read().decode()}") from error


graph = json.loads(args.workflow.read_bytes())
for node in graph.values():
    if node["class_type"] == "H3KilnEncode":
        node["inputs"]["prompt"] = args.prompt
queued = json.loads(fetch("/prompt", {"prompt": graph}))
if queued["node_errors"]:  # ComfyUI answers 200 as long as any one output is valid
    raise SystemExit(f"ComfyUI refused: {queued['node_errors']}")

job = queued["prompt_id"]
while job in fetch("/queue").decode():
    time.sleep(0.5)
entry = json.loads(fetch(f"/history/{job}")).get(job)
if not entry or not entry["status"]["completed"]:
    events = dict(entry["status"]["messages"]) if entry else {}
    raise SystemExit(events.get("execution_error", {}).get("exception_message", "The job was cancelled."))

for output in entry["outputs"].values():
    for picture in output.get("images", []):
        path = Path(Path(picture["filename"]).name)
        with path.open("xb") as file:
            file.write(fetch(f"/view?{urlencode(picture)}"))
        print(path)
