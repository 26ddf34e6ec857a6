"""Tests the validation of the registry URL."""

import pytest

from orderlane.schemas.errors import InputError
from orderlane.streams.kafka.registry import Registry


@pytest.mark.parametrize(
    "url",
    [
        "shop:s3cret@127.0.0.1:8081",
        "ftp://shop:s3cret@127.0.0.1",
        "http://shop:s3cret",
        "http://shop:s3cret/x@127.0.0.1",
        "http://shop:12/s3cret@127.0.0.1",
        "http://shop:12?s3cret@127.0.0.1",
        "http://shop:12#s3cret@127.0.0.1",
        "http://shop:[s3cret@127.0.0.1",
    ],
)
def test_an_invalid_url_is_rejected_without_its_password(url):
    with pytest.raises(InputError, match="must have the form") as exc_info:
        Registry(url)

    assert "s3cret" not in str(exc_info.value)
