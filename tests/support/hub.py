"""A Hugging Face Hub on loopback, with the routes that its client uses for one model."""

import hashlib
import json
import re
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

MODEL = "snug-tests/model"


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits = {}
        self.refs = {}
        self.failing = "(?!)"  # Paths that match get a 503.
        self.downloads = []  # of whole files
        self.ranged_bytes = 0
        self.honours_ranges = True
        self.after_download = lambda: None

    def commit(self, folder, ref="main"):
        """Publishes a folder's files, and gives the commit."""
        commit = hashlib.sha1(str(len(self.commits)).encode()).hexdigest()
        files = [path for path in folder.rglob("*") if path.is_file()]
        self.commits[commit] = {str(path.relative_to(folder)): path.read_bytes() for path in files}
        self.refs[ref] = commit
        return commit


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        if re.search(hub.failing, path):
            return self.reply(503)
        route = re.fullmatch(rf"/(?:api/models/)?{MODEL}(?:/(revision|tree|resolve)/([^/]+)/?(.*))?", path)
        if not route:
            return self.reply(404, {"X-Error-Code": "RepoNotFound"})
        kind, revision, name = route.groups()
        commit = hub.refs.get(revision or "main", revision)
        if commit not in hub.commits:
            return self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        files = hub.commits[commit]
        if name and name not in files:
            return self.reply(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        if kind == "resolve":
            return self.send_file(name, files[name], commit)
        listing = {"id": MODEL, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
        if kind == "tree":
            listing = [{"type": "file", "path": name, "size": len(files[name]), "oid": name} for name in files]
        return self.reply(200, body=json.dumps(listing).encode())

    do_HEAD = do_GET

    def send_file(self, name, content, commit):
        headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha1(content).hexdigest()}
        span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if span and self.server.honours_ranges:
            part = content[int(span[1]) : int(span[2]) + 1]
            self.server.ranged_bytes += len(part)
            return self.reply(206, headers, part)
        if self.command == "GET":
            self.server.downloads.append(name)
            self.server.after_download()
        return self.reply(200, headers, content)

    def reply(self, status, headers=None, body=b""):
        self.send_response(status)
        for name, value in {**(headers or {}), "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            with suppress(ConnectionError):  # A client may need only the start.
                self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def running_hub(monkeypatch, cache):
    """This process and its children use it, with an empty cache and no pause between retries."""
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_HUB_CACHE", str(cache))
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        constants = {
            "ENDPOINT": hub.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(cache),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }
        for name, value in constants.items():
            monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", hub.url)
        monkeypatch.setattr("transformers.utils.hub._hf_api", None, raising=False)  # It remembers an endpoint.
        monkeypatch.setattr(
            "huggingface_hub.utils._http.time", SimpleNamespace(**vars(time) | {"sleep": lambda _: None})
        )
        try:
            yield hub
        finally:
            hub.shutdown()
