"""The policies never write an unencrypted TLS private key."""

import re
import ssl
from pathlib import Path
from types import SimpleNamespace

import pytest
import trustme

from orderlane.streams.policies.credentials import create_faust_credentials
from tests.support.secured import create_keystore, encode_pkcs8_key


@pytest.mark.parametrize(
    "names",
    [
        "certificate.location key.location",
        "certificate.location key.pem",
        "certificate.pem key.location",
        "certificate.pem key.pem",
        "certificate.pem",
        "keystore.location keystore.password",
    ],
)
@pytest.mark.parametrize("password", ["", "s3cret"])
def test_a_temporary_file_contains_no_unencrypted_key(tmp_path, monkeypatch, names, password):
    leaf = trustme.CA().issue_cert("shop.invalid")
    certificate, key = leaf.cert_chain_pems[0].bytes(), encode_pkcs8_key(leaf, password)
    contents = {
        "certificate": certificate if "key" in names else certificate + key,
        "key": key,
        "keystore": create_keystore(leaf, "s3cret"),
    }
    properties = {"security.protocol": "ssl", "ssl.key.password": password}
    for name in names.split():
        kind, source = name.split(".")
        if source == "location":
            (tmp_path / kind).write_bytes(contents[kind])
            properties[f"ssl.{name}"] = str(tmp_path / kind)
        else:
            properties[f"ssl.{name}"] = contents[kind].decode() if source == "pem" else "s3cret"
    loaded_files, load_cert_chain = {}, ssl.SSLContext.load_cert_chain

    def record_files(context, certfile, keyfile=None, password=None):
        loaded_files.update({path: Path(path).read_text() for path in (certfile, keyfile) if path})
        load_cert_chain(context, certfile, keyfile, password)

    monkeypatch.setattr(ssl.SSLContext, "load_cert_chain", record_files)

    create_faust_credentials(SimpleNamespace(read_kafka_properties=lambda: properties))

    assert loaded_files
    for name in "ssl.certificate.location", "ssl.key.location":
        if name in properties:
            assert loaded_files.pop(properties[name], None)
    for path, content in loaded_files.items():
        assert not re.search(r"BEGIN (?!ENCRYPTED).*PRIVATE KEY", content)
        assert not Path(path).exists()
