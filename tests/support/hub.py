"""A loopback Hub with one dataset repository, which serves the requests of `huggingface_hub`'s upload and download."""

import base64
import hashlib
import json
import re
from contextlib import contextmanager
from urllib.parse import unquote

from .servers import _FileHandler, serve_files

REPO_ID = "lab/dots"


def _hash_blob(content):
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


class _HubHandler(_FileHandler):
    def send_json(self, value):
        self.send_reply(200, json.dumps(value).encode(), {"Content-Type": "application/json"})

    def do_POST(self):
        server, path = self.server, self.path.split("?")[0]
        body = self.rfile.read(int(self.headers["Content-Length"]))
        server.requests.append(path)
        if path == "/api/repos/create":
            if server.is_private is None:
                server.is_private = json.loads(body).get("visibility") == "private" or json.loads(body).get("private")
            self.send_json({"url": f"{server.url}/datasets/{REPO_ID}"})
        elif path == "/api/validate-yaml":
            self.send_json({"warnings": [], "errors": []})
        elif "/preupload/" in path:
            mode = {"uploadMode": "regular", "shouldIgnore": False}
            self.send_json({"files": [{"path": file["path"], **mode} for file in json.loads(body)["files"]]})
        elif "/commit/" in path:
            for operation in map(json.loads, body.splitlines()):
                if operation["key"] == "file":
                    server.files[operation["value"]["path"]] = base64.b64decode(operation["value"]["content"])
                elif operation["key"] == "deletedFile":
                    del server.files[operation["value"]["path"]]
            server.commit = _hash_blob(body)
            url = f"{server.url}/datasets/{REPO_ID}/commit/{server.commit}"
            self.send_json({"commitUrl": url, "commitOid": server.commit})
        else:
            self.send_reply(404, b"")

    def do_GET(self):
        server, path = self.server, unquote(self.path.split("?")[0])
        server.requests.append(path)
        if re.fullmatch(rf"/api/datasets/{REPO_ID}(/revision/\w+)?", path):
            siblings = [{"rfilename": name} for name in server.files]
            self.send_json({"id": REPO_ID, "sha": server.commit, "private": server.is_private, "siblings": siblings})
        elif re.fullmatch(rf"/api/datasets/{REPO_ID}/tree/\w+", path):
            self.send_json(
                [
                    {"type": "file", "path": name, "size": len(content), "oid": _hash_blob(content)}
                    for name, content in server.files.items()
                ]
            )
        elif (match := re.fullmatch(rf"/datasets/{REPO_ID}/resolve/\w+/(.+)", path)) and match[1] in server.files:
            content = server.files[match[1]]
            self.send_reply(200, content, {"X-Repo-Commit": server.commit, "ETag": f'"{_hash_blob(content)}"'})
        else:
            self.send_reply(404, b"", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": server.commit})

    do_HEAD = do_GET


@contextmanager
def serve_hub():
    with serve_files({}, handler=_HubHandler) as server:
        server.is_private, server.commit = None, "0" * 40
        yield server
