"""As much of the Hub's HTTP API as uploading and loading a model takes, on loopback."""

import base64
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlparse

from huggingface_hub import constants, hf_api

TOKEN = "hf_mocktokenmocktokenmocktoken"
PAGE, TIMEOUT = 8, 60
REPO = r"([\w.-]+/[\w.-]+)"


class MockHub(ThreadingHTTPServer):
    def __init__(self, client_home):
        super().__init__(("127.0.0.1", 0), Handler)
        self.files, self.private, self.fetched = {}, {}, set()
        self.most_siblings, self.gated = None, set()
        self.tags = {}  # the name of each, and the entry of `files` that holds its content
        self.refusals = 0  # downloads still to be answered with the rate limit
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.client = {"HF_ENDPOINT": self.url, "HF_HOME": str(client_home), "HF_TOKEN": TOKEN}
        self.client |= {"HF_HUB_CACHE": str(client_home / "hub"), "HF_HUB_DISABLE_XET": "1"}
        self.client["HF_HUB_ETAG_TIMEOUT"] = str(TIMEOUT)

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()
        return self

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()

    def publish(self, repo, folder):
        files = (file for file in folder.rglob("*") if file.is_file())
        self.files[repo] = {
            file.relative_to(folder).as_posix(): file.read_bytes() for file in files
        }
        self.private[repo] = False

    def commit(self, repo):
        return hashlib.sha1(repr(sorted(self.files[repo].items())).encode()).hexdigest()

    def serve_this_process(self, monkeypatch):
        """huggingface_hub has read the environment already."""
        resolve = self.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", self.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", resolve)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", self.client["HF_HUB_CACHE"])
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", TIMEOUT)
        monkeypatch.setattr(hf_api.api, "endpoint", self.url)
        monkeypatch.setenv("HF_TOKEN", TOKEN)


def listing(name, content):
    entry = {"type": "file", "path": name, "size": len(content)}
    pointer = {"oid": hashlib.sha256(content).hexdigest(), "size": len(content), "pointerSize": 1}
    large = {"lfs": pointer} if name.endswith(".safetensors") else {}
    return entry | large | {"oid": hashlib.sha1(content).hexdigest()}


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def reply(self, body, status=200, **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content_Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def do_GET(self):
        hub, path = self.server, unquote(urlparse(self.path).path)
        repo = (
            re.match(rf"/(?:api/models/|api/datasets/|datasets/)?{REPO}", path) or [None, None]
        )[1]
        if repo not in hub.files:
            return self.reply({}, 404, X_Error_Code="RepoNotFound")
        if repo in hub.gated and "/resolve/" in path:
            return self.reply({}, 403, X_Error_Code="GatedRepo")
        revision = (re.search(r"/(?:resolve|revision|tree)/([^/]+)", path) or [None, "main"])[1]
        tagged = hub.tags | {hub.commit(content): content for content in hub.tags.values()}
        if hub.tags and revision not in (*tagged, "main", hub.commit(repo)):
            return self.reply({}, 404, X_Error_Code="RevisionNotFound")
        content = tagged.get(revision, repo)
        files, commit = hub.files[content], hub.commit(content)
        if match := re.fullmatch(rf"(?:/datasets)?/{REPO}/resolve/[^/]+/(.+)", path):
            if match[2] not in files:
                return self.reply({}, 404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
            if hub.refusals and self.command == "GET":
                hub.refusals -= 1
                return self.reply({}, 429, RateLimit='"resolvers";r=0;t=0')
            hub.fetched.add(match[2])
            entry = listing(match[2], files[match[2]])
            etag = entry.get("lfs", entry)["oid"]
            return self.reply(files[match[2]], ETag=f'"{etag}"', X_Repo_Commit=commit)
        if "/tree/" in path:
            start = int(parse_qs(urlparse(self.path).query).get("cursor", [0])[0])
            page = [listing(*file) for file in list(files.items())[start : start + PAGE]]
            later = {"Link": f'<{hub.url}{path}?cursor={start + PAGE}>; rel="next"'}
            return self.reply(page, **later if start + PAGE < len(files) else {})
        siblings = [{"rfilename": name} for name in list(files)[: hub.most_siblings]]
        return self.reply(
            {"id": repo, "sha": commit, "private": hub.private[repo], "siblings": siblings}
        )

    do_HEAD = do_GET

    def do_POST(self):
        hub, body = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        if self.path == "/api/validate-yaml":
            return self.reply({})
        if self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self.reply({"error": "Invalid credentials"}, 401)
        if self.path == "/api/repos/create":
            request = json.loads(body)
            repo = f"{request['organization'] or 'me'}/{request['name']}"
            status = 409 if repo in hub.files else 200
            hub.files.setdefault(repo, {})
            hub.private.setdefault(
                repo, request.get("private") or request.get("visibility") == "private"
            )
            return self.reply({"url": f"{hub.url}/{repo}"}, status)
        repo, action = re.match(rf"/api/models/{REPO}/(\w+)", self.path).groups()
        if action == "preupload":
            modes = {"uploadMode": "regular", "shouldIgnore": False}
            return self.reply(
                {"files": [{"path": f["path"], **modes} for f in json.loads(body)["files"]]}
            )
        for line in map(json.loads, body.splitlines()):
            if line["key"] == "file":
                hub.files[repo][line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            elif line["key"] == "deletedFile":
                del hub.files[repo][line["value"]["path"]]
        commit = hub.commit(repo)
        return self.reply({"commitOid": commit, "commitUrl": f"{hub.url}/{repo}/commit/{commit}"})
