"""A proxy on the loopback interface, which delays requests, breaks some, and counts bytes."""

import ctypes
import multiprocessing
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from enum import IntEnum
from http.client import HTTPConnection, HTTPException, HTTPResponse
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

_BLOCK_BYTES = 1 << 20
_SLOW_DOWN = b"<Error><Code>SlowDown</Code><Message>Reduce your request rate.</Message></Error>"
_processes = multiprocessing.get_context("fork")


class Breakage(IntEnum):
    """What becomes of a request."""

    NONE = 0
    ERROR = 1  # it is answered with status 503, and never reaches the server
    CUT = 2  # the connection drops: in the middle of a download, or before anything else is sent
    LOST_RESPONSE = 3  # a write succeeds, and then the connection drops


class Controls(ctypes.Structure):
    """The proxy's settings and counts, in memory that its process shares with ours."""

    _fields_ = (
        ("delay", ctypes.c_double),  # in seconds, for each request
        ("breakage", ctypes.c_int),
        ("spared", ctypes.c_long),  # how many requests pass before the first is broken
        ("left_to_break", ctypes.c_long),
        ("broken", ctypes.c_long),
        ("requests", ctypes.c_long),
        ("downloaded", ctypes.c_long),  # the bytes of all responses' bodies
        ("uploaded", ctypes.c_long),
    )


class Proxy(NamedTuple):
    """A running proxy."""

    port: int
    pid: int
    controls: Controls


@contextmanager
def proxy_to(port: int) -> Iterator[Proxy]:
    """Start a proxy to a local port, in a process of its own."""
    with _Listener(port) as listener:
        process = _processes.Process(target=listener.serve_forever, daemon=True)
        process.start()
    try:
        yield Proxy(listener.server_port, process.pid or 0, listener.controls)
    finally:
        process.kill()
        process.join()


class _Listener(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, target: int) -> None:
        super().__init__(("127.0.0.1", 0), _Relay)
        self.target, self.lock = target, _processes.Lock()
        self.controls: Controls = _processes.RawValue(Controls)

    def next_breakage(self, is_write: bool) -> Breakage:
        controls = self.controls
        with self.lock:
            controls.requests += 1
            if controls.breakage == Breakage.LOST_RESPONSE and not is_write:
                return Breakage.NONE
            controls.spared -= 1
            if controls.spared >= 0 or controls.left_to_break <= 0:
                return Breakage.NONE
            controls.left_to_break -= 1
            controls.broken += 1
            return Breakage(controls.breakage)


class _Relay(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: _Listener

    def handle(self) -> None:
        self._upstream = HTTPConnection("127.0.0.1", self.server.target)
        with closing(self._upstream), suppress(OSError, HTTPException):  # clients get killed
            super().handle()

    def _relay(self) -> None:
        length = int(self.headers.get("Content-Length", 0))
        if len(body := self.rfile.read(length)) < length:
            raise ConnectionResetError
        breakage = self.server.next_breakage(self.command not in ("GET", "HEAD"))
        time.sleep(self.server.controls.delay)
        if breakage == Breakage.ERROR:
            self._send_head(503, [("Content-Length", str(len(_SLOW_DOWN)))])
            self.wfile.write(b"" if self.command == "HEAD" else _SLOW_DOWN)
            return
        if breakage == Breakage.CUT and self.command != "GET":
            raise ConnectionResetError
        # The Host header stays, since the signature covers it.
        headers = {name: x for name, x in self.headers.items() if name.lower() != "expect"}
        self._upstream.request(self.command, self.path, body or None, headers)
        with self.server.lock:
            self.server.controls.uploaded += length
        response = self._upstream.getresponse()
        if breakage == Breakage.LOST_RESPONSE:
            raise ConnectionResetError
        self._pass_on(response, is_cut=breakage == Breakage.CUT)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _relay

    def _pass_on(self, response: HTTPResponse, is_cut: bool) -> None:
        own = "connection", "transfer-encoding"
        headers = [(name, x) for name, x in response.getheaders() if name.lower() not in own]
        is_streamed = response.getheader("Content-Length") is not None
        block = response.read(_BLOCK_BYTES if is_streamed else None)
        if not is_streamed:
            headers.append(("Content-Length", str(len(block))))
        self._send_head(response.status, headers)
        if is_cut:
            self.wfile.write(block[: len(block) // 2])
            raise ConnectionResetError
        while block:
            with self.server.lock:
                self.server.controls.downloaded += len(block)
            self.wfile.write(block)
            block = response.read(_BLOCK_BYTES)

    def _send_head(self, status: int, headers: list[tuple[str, str]]) -> None:
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()
