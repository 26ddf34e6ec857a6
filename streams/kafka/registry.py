"""Registers and resolves schemas in a registry that implements Confluent's REST API."""

import json
import re
import ssl
import time
from collections.abc import Callable
from contextlib import closing
from functools import lru_cache
from pathlib import Path
from typing import cast
from urllib.parse import unquote, urlsplit
from uuid import UUID

lazy import httpx2
lazy from confluent_kafka.schema_registry import Schema, SchemaRegistryClient, SchemaRegistryError

from ...schemas.codecs import framing
from ...schemas.codecs.records import DECISION_HEADERS
from ...schemas.codecs.registry_schemas import ReadFramed, build_framed_reader
from ...schemas.errors import InputError, OrderlaneError, UnavailableError, Undecodable
from ...schemas.messages.control import RULES_VERSION
from ...schemas.messages.decision import Decision
from ..settings import Settings

DECISION_SCHEMA_VERSIONS = range(1, len(DECISION_HEADERS) + 1)
REQUEST_TIMEOUT_SECONDS = 4
_MAX_RESPONSE_BYTES = 1024 * 1024
_MAX_SCHEMAS = 256
_REJECTION_CACHE_SECONDS = 5
_NOT_FOUND_CODES = (40401, 40402, 40403)
_ACCESS_ERRORS = {401: "rejected the credentials", 403: "denied access"}
_INVALID_RESPONSE = "returned an invalid response; check the URL"
_SCHEMA_RESPONSE_PREFIX = re.compile(rb'\s*\{.{0,4096}?"schema"\s*:', re.DOTALL)
_REJECTED_ID_STATUSES = (400, 403, 422)
"""Redpanda returns 403 for an id that does not exist or that the account may not read."""
_REJECTED_GUID_STATUSES = (*_REJECTED_ID_STATUSES, 404, 405, 501)
"""An older registry has no endpoint for GUIDs."""


class _HttpStatusError(UnavailableError):
    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class Registry:
    """A schema registry client. An outage raises `UnavailableError`, never `Undecodable`."""

    def __init__(self, url: str, decisions_topic: str | None = None) -> None:
        """The subject of `decisions_topic` distinguishes an unknown schema id from an outage."""
        try:
            parts = urlsplit(url)
            is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            is_valid = False
        if not is_valid or "@" in parts.path or parts.query or parts.fragment:
            raise InputError(
                "the schema registry URL must have the format https://user:password@host:8081, "
                "with any / ? or # in the password written as %2F, %3F or %23"
            )
        self._url = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}"
        username, password = unquote(parts.username or ""), unquote(parts.password or "")
        self._credentials = (username, password) if username else None
        self._decisions_topic = decisions_topic
        self._readers: dict[int | UUID, ReadFramed] = {}
        self._rejections: dict[int | UUID, tuple[float, str]] = {}

    def decode_value(
        self, value: bytes, rules_version: int = RULES_VERSION
    ) -> Decision | dict[str, object]:
        schema_id = _parse_schema_id(value)
        return (self._readers.get(schema_id) or self._load_reader(schema_id))(value, rules_version)

    def register_schemas(self, topic: str) -> None:
        """Registers each missing version of the decision schema, oldest first."""
        for version in DECISION_SCHEMA_VERSIONS:
            if self._find_own_schema_id(topic, version) is None:
                self._register_schema(topic, version)

    def fetch_header(self, topic: str, version: int = 1) -> bytes:
        """Returns the Confluent header for values of `version` of the decision schema."""
        if (schema_id := self._find_own_schema_id(topic, version)) is not None:
            return framing.build_confluent_header(schema_id)
        raise OrderlaneError(
            f"the schema registry lacks decision schema v{version} under subject {topic}-value; "
            "run `orderlane init` with ORDERLANE_SCHEMA_REGISTRY set"
        )

    def _register_schema(self, topic: str, version: int) -> None:
        schema = _build_schema(version)
        self._send_request(lambda client: client.register_schema(f"{topic}-value", schema))

    def _load_reader(self, schema_id: int | UUID) -> ReadFramed:
        if len(self._readers) + len(self._rejections) > _MAX_SCHEMAS:
            self._readers, self._rejections = {}, {}
        expires_at, rejection = self._rejections.get(schema_id, (0, ""))
        if time.monotonic() > expires_at:
            rejection = f"The schema registry has no schema {schema_id}."
            try:
                if (text := self._resolve_schema(schema_id)) is not None:
                    reader = self._readers[schema_id] = build_framed_reader(str(text))
                    return reader
            except Undecodable as error:
                rejection = str(error)
            self._rejections[schema_id] = time.monotonic() + _REJECTION_CACHE_SECONDS, rejection
        raise Undecodable("unknown_schema", rejection)

    def _resolve_schema(self, schema_id: int | UUID) -> str | None:
        """Raises `Undecodable` if the registry rejects `schema_id` but serves other requests."""
        is_guid = isinstance(schema_id, UUID)
        try:
            return self._fetch_schema(schema_id)
        except _HttpStatusError as error:
            status = error.status
            statuses = _REJECTED_GUID_STATUSES if is_guid else _REJECTED_ID_STATUSES
            if status not in statuses or not self._is_serving(needs_own_schema=status == 403):
                raise
        # Retry, because the first rejection may be from an outage that ended before `_is_serving`.
        try:
            return self._fetch_schema(schema_id)
        except _HttpStatusError as error:
            if error.status != status:
                raise
        raise Undecodable(
            "unknown_schema",
            f"The schema registry returned HTTP {status} for schema {schema_id}: there is no such "
            "schema, or the processors' account lacks read access to its subject.",
        )

    def _is_serving(self, *, needs_own_schema: bool) -> bool:
        """Reads Orderlane's own schema by id. Raises `UnavailableError` if the request fails."""
        if self._decisions_topic is None:
            return False
        if (schema_id := self._find_own_schema_id(self._decisions_topic)) is None:
            return not needs_own_schema
        return self._fetch_schema(schema_id) is not None

    def _find_own_schema_id(self, topic: str, version: int = 1) -> int | None:
        return self._send_request(
            lambda client: client.lookup_schema(f"{topic}-value", _build_schema(version)).schema_id
        )

    def _fetch_schema(self, schema_id: int | UUID) -> str | None:
        # `get_schema` parses the whole response, and fails on an unknown rule kind.
        path = f"schemas/{'guids' if isinstance(schema_id, UUID) else 'ids'}/{schema_id}"
        return self._send_request(lambda client: client._rest_client.get(path).get("schema"))

    def _send_request[Result](
        self, request: Callable[[SchemaRegistryClient], Result | None]
    ) -> Result | None:
        """Returns the result of `request`, or None if the error code is in `_NOT_FOUND_CODES`."""
        location, cause = f"the schema registry at {self._url}", _INVALID_RESPONSE
        with self._create_client() as client:
            try:
                if (result := request(client)) is not None:
                    return result
            except (httpx2.HTTPError, httpx2.InvalidURL) as error:
                raise UnavailableError(f"{location} does not respond: {error}") from None
            except SchemaRegistryError as error:
                status = error.http_status_code
                if status == 404 and error.error_code in _NOT_FOUND_CODES:
                    return None
                if error.error_message and error.error_code != SchemaRegistryError.UNKNOWN:
                    cause = str(error.error_message)[:300]
                cause = _ACCESS_ERRORS.get(status, cause)
                raise _HttpStatusError(f"{location}: {cause} (HTTP {status})", status) from None
            except ValueError, TypeError, AttributeError:
                pass  # The client raises these for a 2xx body that is not the expected JSON object.
        raise UnavailableError(f"{location}: {cause}")

    def _create_client(self) -> SchemaRegistryClient:
        """Creates a client for one request, so that no cached schema can conceal an outage."""
        # `ssl.ca.location` has no certificates, so the default session does not load certifi.
        config = {"url": self._url, "max.retries": 0, "ssl.ca.location": str(Path(__file__).parent)}
        client = SchemaRegistryClient(config)
        # Replace the session: no option sets the TLS flags, the trust store or a response limit.
        client.close()
        rest_client, is_https = client._rest_client, self._url.startswith("https:")
        rest_client.session = httpx2.Client(
            auth=self._credentials,
            timeout=REQUEST_TIMEOUT_SECONDS,
            verify=_create_tls_context() if is_https else rest_client.verify,
            trust_env=False,
            headers={"Accept-Encoding": "identity"},
            event_hooks={"response": [_limit_response_size]},
        )
        return client


def get_schema_registry(settings: Settings) -> Registry | None:
    url = settings.schema_registry
    return _get_cached_registry(url, settings.decisions_topic) if url else None


@lru_cache(maxsize=8)
def _get_cached_registry(url: str, decisions_topic: str) -> Registry:
    return Registry(url, decisions_topic)


def _parse_schema_id(value: bytes) -> int | UUID:
    """Returns the schema id or GUID of a value in Confluent's framing."""
    id_bytes = value[1 : framing.CONFLUENT_PREFIX_BYTES[value[0]]]
    return UUID(bytes=id_bytes) if value[0] else int.from_bytes(id_bytes, signed=True)


def _create_tls_context() -> ssl.SSLContext:
    context = ssl.create_default_context()
    # librdkafka accepts private CAs, which often lack the extensions that strict mode requires.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    return context


def _limit_response_size(response: httpx2.Response) -> None:
    """Truncates the body after `_MAX_RESPONSE_BYTES`. Raises if the body is an oversized schema."""
    content = b""
    with closing(cast(httpx2.SyncByteStream, response.stream)) as stream:
        for chunk in stream:
            if len(content := content + chunk) > _MAX_RESPONSE_BYTES:
                break
    response.stream = httpx2.ByteStream(content)
    if len(content) > _MAX_RESPONSE_BYTES and _SCHEMA_RESPONSE_PREFIX.match(content):
        raise Undecodable("unknown_schema", "The writer schema is larger than 64 KiB.")


def _build_schema(version: int) -> Schema:
    return Schema(json.dumps(framing.load_schema_versions("decision")[version - 1]))
