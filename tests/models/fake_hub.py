"""The part of the Hugging Face hub's protocol that downloads use, served on loopback."""

import hashlib
import http.server
import json
import re

REPOSITORY = "owner/model"


def digest(content):
    return hashlib.sha1(content).hexdigest()


class FakeHub(http.server.ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits, self.refs, self.downloads = {}, {}, []
        self.is_down = False
        self.after_download = lambda name: None

    def push(self, folder, ref="main"):
        commit = digest(str(len(self.commits)).encode())
        files = (path for path in folder.rglob("*") if path.is_file())
        self.commits[commit] = {str(path.relative_to(folder)): path.read_bytes() for path in files}
        self.refs[ref] = commit
        return commit


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        route = rf"(?:/api/models)?/{REPOSITORY}(?:/(\w+)/(\w+)(?:/(.+))?)?"
        match = re.fullmatch(route, self.path.partition("?")[0])
        if hub.is_down or not match:
            return self.reply(503 if hub.is_down else 404)
        action, revision, name = match.groups()
        commit = hub.refs.get(revision or "main", revision)
        if commit not in hub.commits:
            return self.reply(404, headers={"X-Error-Code": "RevisionNotFound"})
        files, headers = hub.commits[commit], {"X-Repo-Commit": commit}
        if action == "tree":
            tree = [
                {"type": "file", "path": n, "size": len(c), "oid": digest(c)}
                for n, c in files.items()
            ]
            return self.reply(200, json.dumps(tree).encode())
        if action != "resolve":
            info = {"id": REPOSITORY, "sha": commit, "siblings": [{"rfilename": n} for n in files]}
            return self.reply(200, json.dumps(info).encode())
        if name not in files:
            return self.reply(404, headers=headers | {"X-Error-Code": "EntryNotFound"})
        if self.command == "GET":
            hub.downloads.append(name)
            hub.after_download(name)
        return self.reply(200, files[name], headers | {"ETag": digest(files[name])})

    def do_HEAD(self):
        self.do_GET()

    def reply(self, status, body=b"", headers=()):
        self.send_response(status)
        for key, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass
