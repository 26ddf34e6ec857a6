"""TCP proxies in front of the test's own servers, which can disconnect or stall clients."""

import socket
from contextlib import contextmanager, suppress
from threading import Event, Lock, Thread
from urllib.parse import urlsplit

_COMMIT = b"Q\0\0\0\x0bCOMMIT\0"


class Proxy:
    """Listens on loopback from construction until `__exit__`, and forwards bytes both ways."""

    def __init__(self, url):
        parts = urlsplit(url)
        self._target = parts.hostname, parts.port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self.url = url.replace(f":{parts.port}/", f":{self.port}/")
        Thread(target=self._accept_connections, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept_connections(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                Thread(target=self._serve_connection, args=(client,), daemon=True).start()

    def _serve_connection(self, client):
        with suppress(OSError), client, socket.create_connection(self._target) as server:
            for endpoint in client, server:
                endpoint.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            replies = Thread(target=self._pass_replies, args=(server, client), daemon=True)
            replies.start()
            self._pass_requests(client, server, replies)

    def _pass_requests(self, client, server, replies):
        self._copy_bytes(client, server)

    def _pass_replies(self, server, client):
        with suppress(OSError):
            self._copy_bytes(server, client)

    def _copy_bytes(self, source, target):
        for data in receive_chunks(source):
            target.sendall(data)


class DatabaseProxy(Proxy):
    def __init__(self, url):
        self.disconnect_count = 0
        self._scheduled_disconnects = []
        self._lock = Lock()
        super().__init__(url)

    def schedule_disconnect(self, commit_phase, statement=b"COPY fact_rows"):
        """Disconnects the next transaction that sends `statement`, "before" or "after" COMMIT."""
        self._scheduled_disconnects.append((commit_phase, statement))

    def _pass_requests(self, client, server, replies):
        sent_bytes = bytearray()
        for data in receive_chunks(client):
            sent_bytes += data
            commit_phase = self._pop_due_disconnect(sent_bytes) if data == _COMMIT else None
            if commit_phase:
                client.shutdown(socket.SHUT_RDWR)
            if commit_phase != "before":
                server.sendall(data)
            if commit_phase == "after":
                replies.join()  # The thread exits when it fails to forward the COMMIT reply.
            if data == _COMMIT:
                sent_bytes.clear()
        server.shutdown(socket.SHUT_RDWR)

    def _copy_bytes(self, source, target):
        super()._copy_bytes(source, target)
        target.shutdown(socket.SHUT_RDWR)

    def _pop_due_disconnect(self, sent_bytes):
        with self._lock:
            if self._scheduled_disconnects and self._scheduled_disconnects[0][1] in sent_bytes:
                self.disconnect_count += 1
                return self._scheduled_disconnects.pop(0)[0]
        return None


class FaultProxy(Proxy):
    """A proxy that can disconnect or stall all of its connections at any time."""

    def __init__(self, url):
        self._connections = set()
        self._is_forwarding = Event()
        self._is_forwarding.set()
        super().__init__(url)

    def disconnect_all(self):
        """Closes every connection and returns their count."""
        connections = list(self._connections)
        for sockets in connections:
            _shut_down_sockets(sockets)
        return len(connections)

    @contextmanager
    def stall_connections(self):
        """Delays all bytes until the block exits. Yields the connection count."""
        self._is_forwarding.clear()
        try:
            yield len(self._connections)
        finally:
            self._is_forwarding.set()

    def _pass_requests(self, client, server, replies):
        self._connections.add((client, server))
        self._copy_bytes(client, server)
        replies.join()
        self._connections.remove((client, server))

    def _copy_bytes(self, source, target):
        with suppress(OSError):
            for data in receive_chunks(source):
                self._is_forwarding.wait()
                target.sendall(data)
        self._is_forwarding.wait()
        _shut_down_sockets((source, target))


def _shut_down_sockets(sockets):
    for endpoint in sockets:
        with suppress(OSError):
            endpoint.shutdown(socket.SHUT_RDWR)


def receive_chunks(source):
    return iter(lambda: source.recv(1 << 16), b"")
