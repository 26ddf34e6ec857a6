"""Converts the Kafka properties file to credentials for Faust's Kafka client, aiokafka."""

import asyncio
import re
import secrets
import ssl
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from aiokafka.abc import AbstractTokenProvider  # type: ignore[import-untyped]
from faust import auth
lazy from cryptography import exceptions
lazy from cryptography.hazmat.primitives import serialization
lazy from cryptography.hazmat.primitives.asymmetric.types import PrivateKeyTypes
lazy from cryptography.hazmat.primitives.serialization import pkcs12

from ...schemas.errors import InputError
from ..kafka.oauth import CALLBACK_PROPERTY, TokenProvider, get_token_provider
from ..settings import Settings

_PASSWORD_MECHANISMS = ("PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512")
_CERTIFICATE_BLOCK = re.compile(r"-----BEGIN ([A-Z0-9 ]*CERTIFICATE)-----.*?-----END \1-----", re.S)


class _AsyncTokenProvider(AbstractTokenProvider):  # type: ignore[misc]
    def __init__(self, provider: TokenProvider) -> None:
        self._provider = provider
        self._extensions: dict[str, str] = {}

    async def token(self) -> str:
        # The callback may block on the network, and this event loop sends the group's heartbeats.
        token = await asyncio.to_thread(self._provider.get_token)
        self._extensions = token.extensions
        return token.value

    def extensions(self) -> dict[str, str]:
        return self._extensions


@contextmanager
def _translate_load_errors(property_names: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except OSError, TypeError, ValueError, exceptions.UnsupportedAlgorithm:
        raise InputError(
            f"{property_names} is invalid in ORDERLANE_KAFKA_CONFIG; "
            "certificates and keys must be PEM, and a keystore PKCS #12"
        ) from None


def create_faust_credentials(settings: Settings) -> Any:
    properties = settings.read_kafka_properties()
    protocol = properties.get("security.protocol", "plaintext").lower()
    context = _create_ssl_context(properties) if protocol.endswith("ssl") else None
    if not protocol.startswith("sasl"):
        return context and auth.SSLCredentials(context)
    if provider := get_token_provider(settings, properties):
        return auth.OAuthCredentials(oauth_cb=_AsyncTokenProvider(provider), ssl_context=context)
    mechanism = properties.get("sasl.mechanism", "GSSAPI").upper()
    if mechanism not in _PASSWORD_MECHANISMS:
        raise InputError(
            f"the policies do not support sasl.mechanism={mechanism}; use one of "
            f"{', '.join(_PASSWORD_MECHANISMS)}, or OAUTHBEARER with {CALLBACK_PROPERTY}"
        )
    username, password = properties.get("sasl.username"), properties.get("sasl.password")
    return auth.SASLCredentials(
        username=username, password=password, mechanism=mechanism, ssl_context=context
    )


def _create_ssl_context(properties: dict[str, str]) -> ssl.SSLContext:
    """Returns a context that accepts the same brokers as librdkafka does with `properties`."""
    ca_location = properties.get("ssl.ca.location", "probe")
    location: dict[str, Any] = {}
    if ca_location != "probe":
        location["capath" if Path(ca_location).is_dir() else "cafile"] = ca_location
    with _translate_load_errors("ssl.ca.location or ssl.ca.pem"):
        context = ssl.create_default_context(**location, cadata=properties.get("ssl.ca.pem"))
    # VERIFY_X509_STRICT rejects a CA certificate that lacks an extension such as keyUsage,
    # whereas librdkafka accepts that certificate.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    if revocation_list := properties.get("ssl.crl.location"):
        with _translate_load_errors("ssl.crl.location"):
            context.load_verify_locations(revocation_list)
        context.verify_flags |= ssl.VERIFY_CRL_CHECK_LEAF
    if keystore := properties.get("ssl.keystore.location"):
        _load_keystore(context, Path(keystore), properties.get("ssl.keystore.password", ""))
    else:
        _load_pem_key_pair(context, properties)
    is_verified = properties.get("enable.ssl.certificate.verification", "true").lower() != "false"
    algorithm = properties.get("ssl.endpoint.identification.algorithm", "https").lower()
    context.check_hostname = is_verified and algorithm != "none"
    if not is_verified:
        context.verify_mode = ssl.CERT_NONE
    return context


@_translate_load_errors("ssl.certificate.*, ssl.key.location, ssl.key.pem or ssl.key.password")
def _load_pem_key_pair(context: ssl.SSLContext, properties: dict[str, str]) -> None:
    certificate_path = properties.get("ssl.certificate.location")
    key_path = properties.get("ssl.key.location") or None
    password = properties.get("ssl.key.password", "").encode()
    # One inline value may contain both the certificate chain and the key.
    inline_pem = "" if certificate_path else properties.get("ssl.certificate.pem", "")
    if not key_path and (key_pem := properties.get("ssl.key.pem")):
        inline_pem += f"\n{key_pem}"
    if not (certificate_path or key_path or inline_pem):
        return
    with ExitStack() as stack:
        if not certificate_path and inline_pem:
            chain = "\n".join(match[0] for match in _CERTIFICATE_BLOCK.finditer(inline_pem))
            certificate_path = stack.enter_context(_write_temporary_file(chain.encode()))
        if not key_path and "PRIVATE KEY-----" in inline_pem:
            pem_password = password if "ENCRYPTED" in inline_pem else None
            key = serialization.load_pem_private_key(inline_pem.encode(), pem_password)
            encrypted_key, password = _encrypt_key(key)
            key_path = stack.enter_context(_write_temporary_file(encrypted_key))
        context.load_cert_chain(certificate_path or key_path or "", key_path, password)


@_translate_load_errors("ssl.keystore.location or ssl.keystore.password")
def _load_keystore(context: ssl.SSLContext, path: Path, password: str) -> None:
    key, leaf, chain = pkcs12.load_key_and_certificates(path.read_bytes(), password.encode())
    if key is None or leaf is None:
        raise ValueError(f"keystore {path} has no key pair")
    encoding = serialization.Encoding.PEM
    certificates = [certificate.public_bytes(encoding) for certificate in (leaf, *chain)]
    encrypted_key, key_password = _encrypt_key(key)
    with _write_temporary_file(b"".join([*certificates, encrypted_key])) as pem_path:
        context.load_cert_chain(pem_path, password=key_password)


def _encrypt_key(key: PrivateKeyTypes) -> tuple[bytes, bytes]:
    """Returns `key` as encrypted PEM, and its random password."""
    password = secrets.token_hex(32).encode()
    encryption = serialization.BestAvailableEncryption(password)
    encoding, key_format = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    return key.private_bytes(encoding, key_format, encryption), password


@contextmanager
def _write_temporary_file(content: bytes) -> Iterator[str]:
    """Yields the path of a file with mode 0600, since `ssl` loads a key pair only from files."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(content)
        file.flush()
        yield file.name
