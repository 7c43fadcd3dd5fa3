"""A stand-in for the Hugging Face Hub on a loopback port: repository listings, and files behind a redirect."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT = "8ced" + "0" * 36


def listed(name, data):
    entry = {"type": "file", "path": name, "size": len(data)}
    entry["oid"] = hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()
    if name.endswith(".safetensors"):
        entry["lfs"] = {"oid": hashlib.sha256(data).hexdigest(), "size": len(data), "pointerSize": 134}
    return entry


class Hub(ThreadingHTTPServer):
    def __init__(self, repositories):
        super().__init__(("127.0.0.1", 0), Handler)
        self.repositories = repositories
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests = []  # (file, first byte) of each transfer
        self.refuse = {}  # file -> status
        self.cut = {}  # file -> the byte at which every transfer of it breaks off
        self.corrupt = set()
        self.busy = {}  # file -> how many more transfers of it get a 503
        self.error_code = None  # the Hub's own name for a refusal
        self.ignores_ranges = False
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def answer(self, status, body=b"", length=None, **headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body) if length is None else length, **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        if match := re.fullmatch(r"/api/models/([^/]+/[^/]+)(/tree/\w+|/revision/(\w+))?", path):
            if match[3] not in (None, "main", COMMIT):
                return self.answer(404, X_Error_Code="RevisionNotFound")
            tree = [listed(*file) for file in hub.repositories[match[1]].items()]
            about = {"id": match[1], "sha": COMMIT}
            return self.answer(200, json.dumps(tree if "/tree/" in path else about).encode())
        if not (match := re.fullmatch(rf"(/cdn)?/([^/]+/[^/]+)/resolve/{COMMIT}/(.+)", path)):
            return self.answer(404)
        name = match[3]
        if name in hub.refuse:
            return self.answer(hub.refuse[name], **{"X_Error_Code": hub.error_code} if hub.error_code else {})
        if self.command == "HEAD":
            entry = listed(name, hub.repositories[match[2]][name])
            return self.answer(200, length=entry["size"], X_Repo_Commit=COMMIT, ETag=entry.get("lfs", entry)["oid"])
        if hub.busy.get(name):
            hub.busy[name] -= 1
            return self.answer(503)
        if not match[1]:
            return self.answer(302, Location=f"/cdn{path}")
        data = hub.repositories[match[2]][name]
        if name in hub.corrupt:
            data = data[:-1] + bytes([data[-1] ^ 1])
        first = 0 if hub.ignores_ranges else int(re.search(r"\d+", self.headers.get("Range", "0"))[0])
        hub.requests.append((name, first))
        span = {"Content_Range": f"bytes {first}-{len(data) - 1}/{len(data)}"} if first else {}
        self.answer(206 if first else 200, data[first : hub.cut.get(name)], len(data) - first, **span)
