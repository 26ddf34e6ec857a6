"""A byte-level HTTP client, for requests that an ordinary client cannot send."""

import http.client
import socket
from typing import NamedTuple
from urllib.parse import urlsplit


class RawResponse(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes


def format_request(method, path, body=b"", **headers):
    """Returns a request's bytes. An underscore in a header's name stands for a hyphen."""
    if body and "transfer_encoding" not in headers:
        headers.setdefault("content_length", len(body))
    lines = [f"{name.replace('_', '-')}: {value}" for name, value in headers.items()]
    return "\r\n".join([f"{method} {path} HTTP/1.1", "host: test", *lines, "\r\n"]).encode() + body


def format_chunk(data):
    return b"%x\r\n%s\r\n" % (len(data), data)


class RawConnection:
    def __init__(self, url, data=b""):
        address = urlsplit(url)
        self.socket = socket.create_connection((address.hostname, address.port), timeout=30)
        self._reader = self.socket.makefile("rb")
        self.send(data)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        self._reader.close()
        self.socket.close()

    def send(self, data):
        if data:
            self.socket.sendall(data)

    def read_response(self):
        """Reads one response. A chunked body is left unread."""
        status = int(self._reader.readline().split()[1])
        headers = http.client.parse_headers(self._reader)
        body = self._reader.read(int(headers.get("content-length", 0)))
        return RawResponse(status, headers, body)

    def read_until_closed(self):
        try:
            return self._reader.read()
        except ConnectionResetError:
            return b""
