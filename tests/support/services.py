"""The programs in examples/, as processes that a test can kill and start again."""

import sys

import psutil
import urllib3

from orderlane.compose.ports import HOST, choose_ports
from tests.support.deployment import wait_until
from tests.support.manual import ROOT


class Service:
    def __init__(self, ns, directory, name, *arguments):
        self._ns, self._directory, self._name, self._arguments = ns, directory, name, arguments
        self.start()

    def start(self):
        self.child = self._ns.start_process(
            *self._arguments,
            program=[sys.executable, ROOT / "examples" / f"{self._name}.py"],
            env=self._ns.environment | {"ORDERLANE_HOME": str(self._directory)},
            cwd=self._directory,
        )

    def kill(self):
        assert self.child.poll() is None
        self.child.kill()
        self.child.wait()


class WebService(Service):
    def __init__(self, ns, directory, name, *arguments):
        [port] = choose_ports(directory / f"{name}.ports", 1)
        self.url = f"http://{HOST}:{port}"
        super().__init__(ns, directory, name, "--port", str(port), *arguments)

    def wait_for_listen_addresses(self):
        """Waits until the service listens, and returns its IP addresses."""

        def get_listen_addresses():
            assert self.child.poll() is None
            sockets = psutil.Process(self.child.pid).net_connections()
            return [
                connection.laddr.ip
                for connection in sockets
                if connection.status == psutil.CONN_LISTEN
            ]

        return wait_until(get_listen_addresses)

    def send_request(self, method, path, **options):
        response = urllib3.request(method, self.url + path, timeout=90, retries=False, **options)
        return response.status, response.json()


def build_checkout_request(price=1250, lane="mitte", payment_ref="card"):
    lines = [{"sku": "ramen", "quantity": 2, "unit_price": price}]
    return {"lane": lane, "merchant_id": "m", "payment_ref": payment_ref, "lines": lines}
