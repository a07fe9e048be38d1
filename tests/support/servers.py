"""Loopback mocks of the data servers and the Hub."""

import io
import select
import socket
import socketserver
import threading
from collections import defaultdict
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path


def find_closed_port():
    with socket.socket() as probe_socket:
        probe_socket.bind(("127.0.0.1", 0))
        return probe_socket.getsockname()[1]


class _FileHandler(BaseHTTPRequestHandler):
    """Serves `server.files`, whose values are bytes or paths.

    `server.injected_responses[path]` is a queue of overrides, of which each request consumes one.
    """

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        server, path = self.server, self.path.split("?")[0]
        range_start, range_end = self.headers.get("Range", "bytes=0-")[6:].split("-")
        start = int(range_start)
        server.requests.append((path, start))
        injected_response = server.injected_responses[path].pop(0) if server.injected_responses[path] else None
        body = server.files.get(path)
        if isinstance(injected_response, int | tuple) or body is None:
            status, headers = (
                injected_response if isinstance(injected_response, tuple) else (injected_response or 404, {})
            )
            return self.send_reply(status, b"no", headers)
        if injected_response == "drop":  # close the connection without a response
            self.close_connection = True
            return None
        if injected_response == "html":
            return self.send_reply(200, b"<html>Please sign in</html>")
        with body.open("rb") if isinstance(body, Path) else io.BytesIO(body) as file:
            size = file.seek(0, io.SEEK_END)
            is_range_request = "Range" in self.headers and injected_response not in ("no-range", "short")
            start, stop = (start, min(int(range_end or size) + 1, size)) if is_range_request else (0, size)
            if start >= size:
                return self.send_reply(416, b"")
            file.seek(start)
            content = file.read(stop - start)
        if injected_response == "short":  # a truncated body with a matching Content-Length
            return self.send_reply(200, content[: size // 2])
        headers = {"Content-Range": f"bytes {start}-{stop - 1}/{size}"} if is_range_request else {}
        sent_byte_count = len(content) // 2 if injected_response in ("cut", "stall") else len(content)
        server.response_sizes.append((path, sent_byte_count))
        self.send_reply(206 if is_range_request else 200, content, headers, sent_byte_count)
        if injected_response == "stall":
            server.closing.wait(20)
        self.close_connection = injected_response in ("cut", "stall")

    do_HEAD = do_GET

    def send_reply(self, status, body, headers=None, sent_byte_count=None):
        with suppress(OSError):
            self.send_response(status)
            for name, value in ((headers or {}) | {"Content-Length": len(body)}).items():
                self.send_header(name, value)
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(body[:sent_byte_count])

    def log_message(self, *_):
        pass


class _FileServer(ThreadingHTTPServer):
    request_queue_size = 64

    def handle_error(self, *_):  # ignore client disconnects
        pass


@contextmanager
def serve_files(files, tls=None, handler=_FileHandler):
    server = _FileServer(("127.0.0.1", 0), handler)
    if tls:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
    server.files, server.injected_responses, server.requests, server.response_sizes = files, defaultdict(list), [], []
    server.closing = threading.Event()
    server.url = f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    try:
        yield server
    finally:
        server.closing.set()
        server.shutdown()
        server.server_close()


class _SocksHandler(socketserver.StreamRequestHandler):
    """SOCKS 5 without authentication (RFC 1928). It connects only to `server.target`, whatever the request."""

    rbufsize = 0

    def handle(self):
        self.rfile.read(self.rfile.read(2)[1])
        self.wfile.write(b"\5\0")
        self.server.connections.append(self.request.recv(262))
        self.wfile.write(b"\5\0\0\1" + bytes(6))
        with socket.create_connection(self.server.target) as target:
            peers = {target: self.request, self.request: target}
            while (readable := select.select(list(peers), [], [], 5)[0]) and (chunk := readable[0].recv(1 << 16)):
                peers[readable[0]].sendall(chunk)


@contextmanager
def run_socks_proxy(server):
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), _SocksHandler) as proxy:
        proxy.daemon_threads, proxy.target, proxy.connections = True, server.server_address, []
        proxy.url = f"socks5://127.0.0.1:{proxy.server_address[1]}"
        threading.Thread(target=proxy.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()
