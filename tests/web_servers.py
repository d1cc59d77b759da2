"""Small servers on loopback: a web server that can misbehave, and mocks of the Hub, GCS and S3."""

import gzip
import hashlib
import io
import json
import re
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

import numpy as np
from PIL import Image

PAGE = b"<!DOCTYPE html><html><body>Back soon</body></html>"


def png(seed):
    """All have the same length."""
    file = io.BytesIO()
    Image.fromarray(pixels(seed)).save(file, "PNG", compress_level=0)
    return file.getvalue()


def pixels(seed):
    return np.random.default_rng(seed).integers(0, 256, (8, 8, 3), np.uint8)


def tag(data):
    return hashlib.sha1(data).hexdigest()


@dataclass
class Request:
    method: str
    target: str
    headers: object
    time: float = field(default_factory=time.monotonic)

    @property
    def path(self):
        return unquote(urlsplit(self.target).path)

    @property
    def query(self):
        return dict(parse_qsl(urlsplit(self.target).query))


@dataclass
class Answer:
    status: int = 200
    body: bytes = b""
    headers: dict = field(default_factory=dict)
    has_length: bool = True


def as_json(value):
    return Answer(body=json.dumps(value).encode(), headers={"Content-Type": "application/json"})


def page():
    return Answer(body=PAGE, headers={"Content-Type": "text/html"})


class _Listener(ThreadingHTTPServer):
    request_queue_size = 256

    def handle_error(self, request, address):
        """Clients hang up on answers that they do not want."""


class WebServer:
    """`spoil` gets each request and its right answer, and may give another."""

    def __init__(self):
        self.files, self.requests, self.sent = {}, [], 0
        self.gives_ranges = self.gives_lengths = self.gives_tags = True
        self.gzips = False
        self.spoil = lambda request, answer: None
        server = self

        class Handler(BaseHTTPRequestHandler):
            protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

            def do_GET(self):
                server.requests.append(request := Request(self.command, self.path, self.headers))
                answer = server.answer(request)
                answer = server.spoil(request, answer) or answer
                self.send_response(answer.status)
                framing = {"Content-Length": len(answer.body)} if answer.has_length else {"Connection": "close"}
                for name, value in (answer.headers | framing).items():
                    self.send_header(name, str(value))
                self.end_headers()
                if self.command != "HEAD":
                    server.sent += len(answer.body)
                    with suppress(ConnectionError):
                        self.wfile.write(answer.body)

            do_HEAD = do_GET

            def log_message(self, *arguments):
                pass

        self._listener = _Listener(("127.0.0.1", 0), Handler)
        self.host = f"127.0.0.1:{self._listener.server_port}"
        self.url = f"http://{self.host}"
        threading.Thread(target=self._listener.serve_forever, args=(0.01,), daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._listener.shutdown()
        self._listener.server_close()

    def answer(self, request):
        name = request.path[1:] + (f"/{request.query['id']}" if "id" in request.query else "")
        return self.file(request, self.files.get(name))

    def file(self, request, data):
        if data is None:
            return Answer(404)
        answer = Answer(200, data, {"ETag": f'"{tag(data)}"'} if self.gives_tags else {}, self.gives_lengths)
        if self.gzips:
            answer.body, answer.headers["Content-Encoding"] = gzip.compress(data, mtime=0), "gzip"
        if self.gives_ranges and (span := re.fullmatch(r"bytes=(\d+)-(\d+)", request.headers.get("Range", ""))):
            size, start = len(answer.body), int(span[1])
            answer.status, answer.body = 206, answer.body[start : int(span[2]) + 1]
            answer.headers["Content-Range"] = f"bytes {start}-{start + len(answer.body) - 1}/{size}"
        return answer

    def below(self, files, prefix):
        """The files right under a prefix, and the prefixes one slash further."""
        rests = {name: name[len(prefix) :] for name in sorted(files) if name.startswith(prefix)}
        folders = sorted({prefix + rest.partition("/")[0] + "/" for rest in rests.values() if "/" in rest})
        return {name: files[name] for name, rest in rests.items() if "/" not in rest}, folders


class HubServer(WebServer):
    """The dataset me/set. As the Hub does, it sends each download on to a content server."""

    def __init__(self, content_server):
        super().__init__()
        self.commits, self._content = {}, content_server

    def push(self, files):
        self.head = tag(str(len(self.commits)).encode())
        self.commits[self.head] = files
        self._content.files |= {tag(data): data for data in files.values()}

    def answer(self, request):
        route = re.fullmatch(r"(?:/api)?/datasets/me/set(?:/(\w+)/(\w+)/?(.*))?", request.path)
        kind, revision, path = route.groups()
        commit = self.head if revision in (None, "main") else revision
        if (files := self.commits.get(commit)) is None:
            return Answer(404, headers={"X-Error-Code": "RevisionNotFound"})
        if kind == "resolve":
            return Answer(302, headers={"Location": f"{self._content.url}/{tag(files[path])}?Signature=1"})
        if kind == "tree":
            own, folders = self.below(files, f"{path}/" if path else "")
            entries = [
                {"type": "file", "path": name, "size": len(data), "oid": tag(data)} for name, data in own.items()
            ]
            entries += [{"type": "directory", "path": folder[:-1], "oid": "0"} for folder in folders]
            return as_json(entries) if entries else Answer(404, headers={"X-Error-Code": "EntryNotFound"})
        return as_json({"id": "me/set", "sha": commit})


class GoogleServer(WebServer):
    """The bucket `data`, with one object a page."""

    def answer(self, request):
        def facts(name):
            return {"name": name, "size": str(len(self.files[name])), "generation": str(int(tag(self.files[name]), 16))}

        name = request.path.partition("/b/data/o")[2][1:]
        if not name:
            own, folders = self.below(self.files, request.query.get("prefix", ""))
            number = int(request.query.get("pageToken", 0))
            more = {"nextPageToken": str(number + 1)} if number + 1 < len(own) else {"prefixes": folders}
            return as_json({"items": [facts(name) for name in list(own)[number : number + 1]]} | more)
        if name not in self.files:
            return Answer(404)
        if request.query.get("alt") != "media":
            return as_json(facts(name))
        answer = self.file(request, self.files[name])
        answer.headers["x-goog-generation"] = facts(name)["generation"]
        return answer


class S3Server(WebServer):
    """The bucket `data`. Unlike MinIO, it can hold keys with two slashes in a row."""

    def answer(self, request):
        if "list-type" not in request.query:
            answer = self.file(request, self.files.get(request.path.removeprefix("/data/")))
            return Answer(404, b"<Error><Code>NoSuchKey</Code></Error>") if answer.status == 404 else answer
        own, folders = self.below(self.files, request.query.get("prefix", ""))
        parts = [
            f'<Contents><Key>{name}</Key><Size>{len(data)}</Size><ETag>"{tag(data)}"</ETag></Contents>'
            for name, data in own.items()
        ]
        parts += [f"<CommonPrefixes><Prefix>{folder}</Prefix></CommonPrefixes>" for folder in folders]
        return Answer(body=f"<ListBucketResult><Name>data</Name>{''.join(parts)}</ListBucketResult>".encode())
