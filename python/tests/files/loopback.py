"""A web server and an S3 bucket whose every answer a test may change."""

import contextlib
import hashlib
import hmac
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, quote, unquote
from xml.sax.saxutils import escape, unescape


@dataclass
class Request:
    method: str
    target: str
    headers: dict
    body: bytes

    @property
    def key(self):
        return unquote(self.target.partition("?")[0]).removeprefix("/data")[1:]

    @property
    def query(self):
        return dict(parse_qsl(self.target.partition("?")[2], keep_blank_values=True))


@dataclass
class Answer:
    status: int = 200
    body: bytes = b""
    headers: dict = field(default_factory=dict)
    # Only so many bytes are sent. Then the connection is closed, or else left silent.
    cut: int | None = None
    stalls: bool = False


@contextlib.contextmanager
def serving(answer):
    """The URL of a server that asks `answer`, and is silent if that gives nothing."""
    ended = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def respond(self):
            headers = {name.lower(): value for name, value in self.headers.items()}
            length = int(headers.get("content-length", 0))
            body = self.rfile.read(length)
            if len(body) < length:
                return
            given = answer(Request(self.command, self.path, headers, body))
            with contextlib.suppress(OSError):
                if given:
                    self.send_response(given.status)
                    length = {"Content-Length": len(given.body)}
                    for name, value in (length | given.headers).items():
                        self.send_header(name, str(value))
                    self.end_headers()
                    if self.command != "HEAD":
                        self.wfile.write(given.body[: given.cut])
                if not given or given.stalls:
                    ended.wait()

        do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = respond

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 128

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            ended.set()
            server.shutdown()


def tag(content):
    return f'"{hashlib.sha256(content).hexdigest()[:16]}"'


def file_answer(request, content):
    headers = {"ETag": tag(content), "Last-Modified": "Mon, 01 Jan 2024 00:00:00 GMT"}
    wanted = re.fullmatch(r"bytes=(\d+)-(\d*)", request.headers.get("range", ""))
    if not wanted or request.headers.get("if-range", tag(content)) != tag(content):
        return Answer(200, content, headers)
    start, last = int(wanted[1]), min(int(wanted[2] or 1 << 60), len(content) - 1)
    headers["Content-Range"] = f"bytes {start}-{last}/{len(content)}"
    return Answer(206, content[start : last + 1], headers)


def xml(name, inside):
    return Answer(body=f"<{name}>{inside}</{name}>".encode())


def signer(request, secret):
    """The key and the region of a request's signature, if that is right."""
    fields = dict(
        re.findall(r"(\w+)=([^, ]+)", request.headers.get("authorization", ""))
    )
    if not fields:
        return None
    name, *scope = fields["Credential"].split("/")
    pairs = (f"{k}={quote(v, safe='')}" for k, v in sorted(request.query.items()))
    signed = fields["SignedHeaders"]
    canonical = [
        request.method,
        request.target.partition("?")[0],
        "&".join(pairs),
        "".join(f"{name}:{request.headers[name]}\n" for name in signed.split(";")),
        signed,
        request.headers["x-amz-content-sha256"],
    ]
    digest = hashlib.sha256("\n".join(canonical).encode()).hexdigest()
    time = request.headers["x-amz-date"]
    key = f"AWS4{secret}".encode()
    for part in [*scope, f"AWS4-HMAC-SHA256\n{time}\n{'/'.join(scope)}\n{digest}"]:
        key = hmac.digest(key, part.encode(), "sha256")
    return (name, scope[1]) if key.hex() == fields["Signature"] else None


class Bucket:
    def __init__(self):
        self.objects, self.uploads, self.requests = {}, {}, []
        self.region, self.is_public = "us-east-1", False
        self.lock = threading.Lock()
        # A test may put its own function here, and call `usual` from it.
        self.respond = self.usual

    def answer(self, request):
        self.requests.append(request)
        return self.respond(request)

    def usual(self, request):
        name, region = signer(request, "secret") or (None, self.region)
        if region != self.region:
            return Answer(301, headers={"x-amz-bucket-region": self.region})
        if name != "key" and not self.is_public:
            return Answer(403, b"<Error><Code>AccessDenied</Code></Error>")
        with self.lock:
            return self.act(request, request.key, request.query)

    def act(self, request, key, query):
        match request.method:
            case "GET" if "list-type" in query:
                return self.listing(query.get("prefix", ""), query.get("delimiter"))
            case "GET" | "HEAD" if key in self.objects:
                return file_answer(request, self.objects[key])
            case "POST" if "delete" in query:
                keys = re.findall("<Key>(.*?)</Key>", request.body.decode())
                for each in keys:
                    self.objects.pop(unescape(each), None)
                gone = (f"<Deleted><Key>{each}</Key></Deleted>" for each in keys)
                return xml("DeleteResult", "".join(gone))
            case "POST" if "uploads" in query:
                self.uploads[key] = {}
                return xml("InitiateMultipartUploadResult", "<UploadId>1</UploadId>")
            case "POST":
                parts = sorted(self.uploads.pop(key).items())
                self.objects[key] = b"".join(part for _, part in parts)
                return xml("CompleteMultipartUploadResult", '<ETag>"1"</ETag>')
            case "PUT" if "uploadId" in query:
                self.uploads.get(key, {})[int(query["partNumber"])] = request.body
                return Answer(headers={"ETag": '"1"'})
            case "PUT" if "if-none-match" in request.headers and key in self.objects:
                return Answer(412)
            case "PUT":
                self.objects[key] = request.body
                return Answer(headers={"ETag": tag(request.body)})
            case "DELETE":
                (self.uploads if "uploadId" in query else self.objects).pop(key, None)
                return Answer(204)
        return Answer(404)

    def listing(self, prefix, delimiter):
        entries = {}
        for key, content in sorted(self.objects.items()):
            name, slash, _ = key.removeprefix(prefix).partition("/")
            if key.startswith(prefix) and delimiter and slash:
                folder = f"<Prefix>{escape(prefix + name)}/</Prefix>"
                entries[f"{name}/"] = f"<CommonPrefixes>{folder}</CommonPrefixes>"
            elif key.startswith(prefix):
                entries[key] = (
                    f"<Contents><Key>{escape(key)}</Key><Size>{len(content)}</Size>"
                    f"<ETag>{tag(content)}</ETag>"
                    "<LastModified>2024-01-01T00:00:00.250Z</LastModified></Contents>"
                )
        return xml("ListBucketResult", "".join(entries.values()))
