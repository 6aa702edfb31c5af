"""A stand-in for the hub, which the real client can talk to on loopback."""

import hashlib
import json
from http.server import BaseHTTPRequestHandler
from urllib.parse import urlsplit

COMMITS = {
    revision: hashlib.sha1(revision.encode()).hexdigest()
    for revision in (
        *("main", "v2", "pipeline", "stale", "pickled", "split", "resaved"),
        *("adapter", "lora", "tuned"),  # these hold an adapter
    )
}
LISTING = ("GET", "the listing")


class Handler(BaseHTTPRequestHandler):
    """Answers as the hub does. If `server.mirror_status` is set, it answers as a mirror does:
    without error codes, and with that status for a file that the repository lacks.
    """

    def do_HEAD(self):
        path = urlsplit(self.path).path
        is_api = path.startswith("/api/")
        owner, name, *rest = path.removeprefix("/api/models").strip("/").split("/", 4)
        route, revision, filename = [*(rest or ["revision", "main"]), ""][:3]
        self.server.requests.append(LISTING if is_api else (self.command, filename))
        commit = COMMITS.get(revision, revision)
        folder = self.server.root / commit
        if statuses := self.server.statuses.get(self.server.requests[-1][1]):
            self.answer(statuses.pop())
        elif name == "gated" and not is_api:  # the hub lists a gated repository for anyone
            self.refuse(401, "GatedRepo", mirror_status=403)
        elif owner != "team" or name not in ("model", "gated"):
            self.refuse(401, "RepoNotFound", mirror_status=403)
        elif commit not in COMMITS.values():
            self.refuse(404, "RevisionNotFound", mirror_status=404)
        elif is_api:
            self.answer(200, json.dumps(listing(folder, route)).encode())
        elif not (folder / filename).is_file():
            self.refuse(404, "EntryNotFound", self.server.mirror_status, {"X-Repo-Commit": commit})
        else:
            body = (folder / filename).read_bytes()
            etag = f'"{hashlib.sha256(body).hexdigest()}"'
            self.answer(200, body, {"ETag": etag, "X-Repo-Commit": commit})

    do_GET = do_HEAD

    def refuse(self, status, code, mirror_status, headers=None):
        if self.server.mirror_status:
            self.answer(mirror_status)
        else:
            self.answer(status, headers={"X-Error-Code": code, **(headers or {})})

    def answer(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in {**(headers or {}), "Content-Length": len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


def listing(folder, route):
    paths = [path for path in folder.rglob("*") if path.is_file()]
    sizes = {path.relative_to(folder).as_posix(): path.stat().st_size for path in paths}
    if route == "tree":
        return [{"type": "file", "path": name, "size": sizes[name], "oid": name} for name in sizes]
    siblings = [{"rfilename": name} for name in sizes]
    return {"id": "team/model", "sha": folder.name, "siblings": siblings}
