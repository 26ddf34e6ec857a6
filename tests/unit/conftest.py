import pytest


@pytest.fixture(scope="session")
def servers():
    pytest.fail("a unit test requested the `servers` fixture: move it to tests/integration")
