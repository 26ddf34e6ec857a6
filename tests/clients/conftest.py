import pytest

from orderlane import streams
from tests.support.api import run_api_thread
from tests.support.deployment import Deployment


@pytest.fixture(scope="module")
def api(servers):
    """Yields the API of a namespace that has the `delivery` lifecycle and a running worker."""
    with Deployment(servers) as ns:
        ns.init()
        streams.init(lifecycle="delivery", settings=ns.settings)
        with ns.run_worker_thread(), run_api_thread(ns) as api:
            yield api
