import shutil

import pytest

from tests.support.deployment import Deployment
from tests.support.registry import run_schema_registry


@pytest.fixture(scope="session")
def registry(tmp_path_factory):
    """Starts a schema registry and yields its URL."""
    with run_schema_registry(tmp_path_factory.mktemp("registry")) as url:
        yield url


@pytest.fixture(scope="module")
def start_stack(request):
    """Returns a function that starts a `LocalStack`, which is removed after the module's tests."""

    def start_and_register_stack(stack):
        request.addfinalizer(lambda: shutil.rmtree(stack.home, ignore_errors=True))
        request.addfinalizer(stack.down)
        stack.up()
        return stack

    return start_and_register_stack


@pytest.fixture
def registry_ns(servers, registry, monkeypatch):
    """Yields a one-partition namespace whose commands and clients use the registry."""
    monkeypatch.setenv("ORDERLANE_SCHEMA_REGISTRY", registry)
    with Deployment(servers) as deployment:
        deployment.init(1)
        yield deployment
