"""A real schema registry, Apicurio, and a fault-injecting proxy for it."""

import json
import secrets
import socket
import tarfile
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit

import urllib3

from orderlane.compose.packages import HTTP_TIMEOUT_SECONDS, fetch_cached, fetch_conda_environment
from orderlane.compose.ports import HOST, choose_ports
from orderlane.compose.processes import spawn_process
from tests.support.deployment import wait_until
from tests.support.proxy import Proxy, receive_chunks

APICURIO = "io.apicurio:apicurio-registry-app:2.3.1.Final"


def _download_registry(names, entry, _advance):
    """Downloads Apicurio's tar.gz with its libraries, which `fetch_maven_jars` cannot fetch."""
    from jgo.maven import MavenContext, PythonResolver

    group, name, version = names[0].split(":")
    maven = MavenContext(PythonResolver(), repo_cache=entry / "maven", timeout=HTTP_TIMEOUT_SECONDS)
    release = maven.project(group, name).at_version(version)
    archive = release.artifact(classifier="all", packaging="tar.gz").resolve()
    (entry / "lib").mkdir()
    with tarfile.open(archive) as files:
        for member in filter(tarfile.TarInfo.isfile, files):
            directory, _, file = member.name.rpartition("/")
            target = entry / "lib" / file if directory else entry / file
            target.write_bytes(files.extractfile(member).read())
    archive.unlink()


@contextmanager
def run_schema_registry(directory):
    """Starts an in-memory registry and yields the URL of its Confluent-compatible API."""
    java = fetch_conda_environment("openjdk=17") / "lib" / "jvm" / "bin" / "java"
    [jar] = fetch_cached("archive", [APICURIO], _download_registry).glob("*-runner.jar")
    [port] = choose_ports(directory / "ports.json", 1)
    options = "-Xmx512m", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-XX:-UsePerfData"
    listen_options = f"-Dquarkus.http.host={HOST}", f"-Dquarkus.http.port={port}"
    log, url = directory / "registry.log", f"http://{HOST}:{port}/apis/ccompat/v6"
    command = [
        str(java),
        *options,
        *listen_options,
        f"-Djava.io.tmpdir={directory}",
        "-jar",
        str(jar),
    ]
    child = spawn_process(command, directory, log, {})

    def is_ready():
        assert child.poll() is None, log.read_text()
        with suppress(urllib3.exceptions.HTTPError):
            return urllib3.request("GET", f"{url}/subjects", retries=False).status == 200

    try:
        wait_until(is_ready, 180)
        yield url
    finally:
        child.kill()
        child.wait()


def register_schema(url, schema, **extra_fields):
    """Registers `schema` under a random subject, and returns its Confluent wire-format prefix."""
    response = urllib3.request(
        "POST",
        f"{url}/subjects/{secrets.token_hex(5)}/versions",
        json={"schema": schema if isinstance(schema, str) else json.dumps(schema), **extra_fields},
        timeout=60,
    )
    assert response.status == 200, response.data
    return b"\0" + response.json()["id"].to_bytes(4)


class RegistryProxy(Proxy):
    """While `reply` is set, the proxy responds with `reply` and does not forward requests."""

    def __init__(self, url, tls=None):
        self._tls = tls
        self.reply = None
        self.requests = []
        super().__init__(url)
        self.url = f"{'https' if tls else 'http'}://{HOST}:{self.port}{urlsplit(url).path}"

    def _serve_connection(self, tcp_socket):
        with suppress(OSError), tcp_socket:
            super()._serve_connection(
                self._tls.wrap_socket(tcp_socket, server_side=True) if self._tls else tcp_socket
            )

    def _pass_requests(self, client, server, replies):
        for data in receive_chunks(client):
            reply = self.reply
            self.requests.append(data)
            if reply is not None:
                client.sendall(reply)
                break
            server.sendall(data)
        for endpoint in client, server:
            endpoint.shutdown(socket.SHUT_RDWR)


def build_http_response(status, body):
    return f"HTTP/1.1 {status} X\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
