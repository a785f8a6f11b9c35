"""As much of the Hub's HTTP API as uploading and loading a model takes, on loopback."""

import base64
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

TOKEN = "hf_mocktokenmocktokenmocktoken"
REPO = r"([\w.-]+/[\w.-]+)"


class MockHub(ThreadingHTTPServer):
    def __init__(self, client_home):
        super().__init__(("127.0.0.1", 0), Handler)
        self.files, self.private, self.fetched = {}, {}, set()
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.client = {"HF_ENDPOINT": self.url, "HF_HOME": str(client_home), "HF_TOKEN": TOKEN}
        self.client |= {"HF_HUB_CACHE": str(client_home / "hub"), "HF_HUB_DISABLE_XET": "1"}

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
        return hashlib.sha1(b"".join(self.files[repo].values())).hexdigest()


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
        files, commit = hub.files[repo], hub.commit(repo)
        digests = {name: hashlib.sha1(content).hexdigest() for name, content in files.items()}
        if match := re.fullmatch(rf"(?:/datasets)?/{REPO}/resolve/[^/]+/(.+)", path):
            if match[2] not in files:
                return self.reply({}, 404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
            hub.fetched.add(match[2])
            return self.reply(files[match[2]], ETag=f'"{digests[match[2]]}"', X_Repo_Commit=commit)
        if "/tree/" in path:
            return self.reply(
                [
                    {"type": "file", "path": n, "size": len(files[n]), "oid": digests[n]}
                    for n in files
                ]
            )
        siblings = [{"rfilename": name} for name in files]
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
        commit = hub.commit(repo)
        return self.reply({"commitOid": commit, "commitUrl": f"{hub.url}/{repo}/commit/{commit}"})
