"""An HTTP server on loopback that answers as Zenodo does, and misbehaves on request."""

import hashlib
import json
import threading
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

from cryorient.cesped.catalogue import MASK_RECORD, PUBLISHED

CHUNKS = 12  # so that the order of the names is not that of the numbers


class Zenodo(ThreadingHTTPServer):
    """Attributes:
    records: the content of each file of each record.
    faults: for a file's name or a record's number, what goes wrong in its next requests:
        "drop", "corrupt", "ignore range", "endless", or a status with its headers.
    requests: the name and the Range header of each so far.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.records, self.faults, self.requests = defaultdict(dict), defaultdict(list), []
        self.deposit_form = False
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    @property
    def url(self):
        return f"http://127.0.0.1:{self.server_port}"

    def publish(self, name, folder):
        """Serve an entry's folder as the published entry of this name."""
        published = PUBLISHED[name]
        self.records[MASK_RECORD][f"{published.mask}_mask.mrc"] = (folder / "mask.mrc").read_bytes()
        for half, record in enumerate(published.records):
            files = self.records[record]
            for small in (f"particles_{half}.star", f"info_{half}.json"):
                files[small] = (folder / small).read_bytes()
            stack = (folder / f"particles_{half}.mrcs").read_bytes()
            size = len(stack) // CHUNKS + 1
            for i in range(0 if published.images_of else CHUNKS):
                files[f"particles_{half}.mrcs.chunk_{i}"] = stack[i * size : (i + 1) * size]

    def listing(self, record):
        keys = ("filename", "filesize") if self.deposit_form else ("key", "size")
        prefix = "" if self.deposit_form else "md5:"
        files = [
            {keys[0]: name, keys[1]: len(data), "checksum": prefix + hashlib.md5(data).hexdigest()}
            for name, data in sorted(self.records[record].items())
        ]
        return json.dumps({"files": files}).encode()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        match self.path.split("/")[1:]:
            case ["api", "records", record] if int(record) in self.server.records:
                name, body = int(record), self.server.listing(int(record))
            case ["records", record, "files", quoted]:
                name = unquote(quoted)
                body = self.server.records[int(record)][name]
            case _:
                return self.reply(404, b"")
        wanted = self.headers["Range"]
        self.server.requests.append((name, wanted))
        fault = self.server.faults[name].pop(0) if self.server.faults[name] else None
        if isinstance(fault, tuple):
            return self.reply(fault[0], body if fault[0] == 200 else b"", fault[1])
        if fault == "corrupt":
            body = body[:-1] + bytes([body[-1] ^ 1])
        if fault == "endless":
            body *= 3
        if wanted and fault != "ignore range":
            start = int(wanted.removeprefix("bytes=").removesuffix("-"))
            headers = {"Content-Range": f"bytes {start}-{len(body) - 1}/{len(body)}"}
            return self.reply(206, body[start:], headers, fault == "drop")
        return self.reply(200, body, drop=fault == "drop")

    def reply(self, status, body, headers=None, drop=False):
        self.send_response_only(status)
        for header in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body[: len(body) // 3] if drop else body)
