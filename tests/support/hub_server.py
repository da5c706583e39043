"""A stand-in for the Hub on this machine: as much of its HTTP API as pushing and fetching use."""

import base64
import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

TOKEN = "hf_standin"


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.failure = None
        """The status with which to answer every request."""
        self.private = {}
        self.commits = {}
        """By repository, and then by revision: its files."""

    def files(self, repo):
        return self.commits[repo][self.head(repo)]

    def head(self, repo):
        return list(self.commits[repo])[-1]

    def commit(self, repo, files):
        revision = hashlib.sha1(repr((repo, len(self.commits[repo]))).encode()).hexdigest()
        self.commits[repo][revision] = (self.files(repo) if self.commits[repo] else {}) | files
        return revision


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        hub, body = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        repo = "/".join(self.path.split("/")[3:5])
        if hub.failure:
            return self._send({}, hub.failure)
        if not self._has_token():
            return self._send({"error": "Invalid credentials"}, 401)
        if self.path == "/api/repos/create":
            request = json.loads(body)
            repo = f"{request['organization']}/{request['name']}"
            if repo in hub.commits:
                return self._send({"error": "It exists"}, 409)
            hub.private[repo] = bool(
                request.get("private") or request.get("visibility") == "private"
            )
            hub.commits[repo] = {}
            hub.commit(repo, {".gitattributes": b""})
            return self._send({"url": f"{hub.url}/{repo}"})
        if "/preupload/" in self.path:
            mode = {"uploadMode": "regular", "shouldIgnore": False}
            return self._send({"files": [file | mode for file in json.loads(body)["files"]]})
        if "/commit/" in self.path:
            entries = [line["value"] for line in map(json.loads, body.splitlines())]
            if entries[0].get("parentCommit", hub.head(repo)) != hub.head(repo):
                return self._send({"error": "A commit has happened since"}, 412)
            files = {e["path"]: base64.b64decode(e["content"]) for e in entries if "path" in e}
            oid = hub.commit(repo, files)
            return self._send({"commitOid": oid, "commitUrl": f"{hub.url}/{repo}/commit/{oid}"})
        return self._send({})

    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        if hub.failure:
            return self._send({}, hub.failure)
        pattern = r"(?:/api/models)?/([^/]+/[^/]+)(?:/(revision|tree|resolve)/([^/]+)/?(.*))?"
        found = re.fullmatch(pattern, path)
        repo, action, revision, name = found.groups() if found else [None] * 4
        if repo not in hub.commits or (hub.private[repo] and not self._has_token()):
            return self._send({}, 404, {"X-Error-Code": "RepoNotFound"})
        revision = hub.head(repo) if revision in (None, "main") else revision
        if (files := hub.commits[repo].get(revision)) is None:
            return self._send({}, 404, {"X-Error-Code": "RevisionNotFound"})
        tags = {name: hashlib.sha1(data).hexdigest() for name, data in files.items()}
        if action == "tree":
            sizes = {name: len(data) for name, data in files.items()}
            return self._send(
                [{"type": "file", "path": n, "oid": tags[n], "size": sizes[n]} for n in files]
            )
        if action != "resolve":
            info = {"id": repo, "sha": revision, "private": hub.private[repo]}
            return self._send(info | {"siblings": [{"rfilename": name} for name in files]})
        if name not in files:
            return self._send({}, 404, {"X-Error-Code": "EntryNotFound"})
        return self._send(files[name], 200, {"ETag": tags[name], "X-Repo-Commit": revision})

    do_HEAD = do_GET

    def log_message(self, *args):
        pass

    def _has_token(self):
        return self.headers.get("Authorization") == f"Bearer {TOKEN}"

    def _send(self, content, status=200, headers=None):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for header in {"Content-Length": str(len(body)), **(headers or {})}.items():
            self.send_header(*header)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)
