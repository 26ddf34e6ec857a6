"""An S3-compatible server on loopback: MinIO, from conda-forge."""

from contextlib import contextmanager, suppress
from http.client import HTTPConnection
from typing import NamedTuple

import pytest
from pyarrow import fs

from orderlane.compose.packages import fetch_conda_environment
from orderlane.compose.ports import HOST, choose_ports
from orderlane.compose.processes import spawn_process
from tests.support.deployment import wait_until

ACCESS_KEY = "test-access-key"
SECRET_KEY = "test-secret-key"
BUCKET = "bucket"
_REGION = "us-east-1"


class S3Server(NamedTuple):
    endpoint: str

    def build_url(self, path, secret_key=SECRET_KEY):
        options = f"scheme=http&endpoint_override={self.endpoint}&region={_REGION}"
        return f"s3://{ACCESS_KEY}:{secret_key}@{BUCKET}/{path}?{options}"


@contextmanager
def run_s3_server(directory):
    """Yields an `S3Server`, and sets the environment so that a client contacts no other host."""
    [port] = choose_ports(directory / "ports.json", 1)
    endpoint, log = f"{HOST}:{port}", directory / "minio.log"
    program = fetch_conda_environment("minio-server") / "bin" / "minio"
    server_environment = {
        "HOME": str(directory),
        "MINIO_ROOT_USER": ACCESS_KEY,
        "MINIO_ROOT_PASSWORD": SECRET_KEY,
        "MINIO_BROWSER": "off",
        "MINIO_UPDATE": "off",  # The update check would contact the vendor.
    }
    client_environment = {
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ACCESS_KEY_ID": ACCESS_KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
        "AWS_DEFAULT_REGION": _REGION,
        "AWS_REGION": _REGION,
        "AWS_ENDPOINT_URL": f"http://{endpoint}",
    }
    command = [str(program), "server", "--quiet", "--address", endpoint, "objects"]
    child = spawn_process(command, directory, log, server_environment)

    def is_ready():
        assert child.poll() is None, log.read_text()
        connection = HTTPConnection(HOST, port, timeout=5)
        with suppress(OSError):
            connection.request("GET", "/minio/health/cluster", headers={"Connection": "close"})
            with connection.getresponse() as response:
                return response.status == 200

    try:
        wait_until(is_ready)
        with pytest.MonkeyPatch.context() as patch:
            for name, value in client_environment.items():
                patch.setenv(name, value)
            fs.S3FileSystem(
                access_key=ACCESS_KEY,
                secret_key=SECRET_KEY,
                region=_REGION,
                endpoint_override=f"http://{endpoint}",
                allow_bucket_creation=True,
            ).create_dir(BUCKET)
            yield S3Server(endpoint)
    finally:
        child.kill()
        child.wait()
