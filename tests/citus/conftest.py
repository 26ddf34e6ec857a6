import pytest

from tests.support import citus


@pytest.fixture(scope="session", autouse=True)
def require_cluster():
    assert citus.DATABASE, "TEST_DATABASE is not set; run `make test-citus DATABASE=URL`"
