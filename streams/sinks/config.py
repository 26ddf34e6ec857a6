"""Reads and validates the TOML file that lists the sinks."""

import re
import tomllib
from collections.abc import Collection, Iterable
from datetime import datetime
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Literal

import httpx2
import msgspec
from msgspec import Meta, Struct

from ...schemas.codecs.json_decision import read_time
from ...schemas.errors import InputError
from ...schemas.messages.validation import MAX_PARTITIONS, truncate_text
from ...schemas.times import to_datetime
from ..consumer.start_offsets import Start
from ..runtime.addresses import is_loopback

MAX_TIMEOUT_SECONDS = 120
"""An attempt must end well within Kafka's `max.poll.interval.ms`, or the member is evicted."""
SECRET_PREFIX = "whsec_"

_SINK_NAME_PATTERN = re.compile("[A-Za-z0-9_-]{1,64}")
_VARIABLE_PATTERN = re.compile(f"(?!{SECRET_PREFIX})[A-Za-z_][A-Za-z0-9_]*")
_TOPIC_PATTERN = re.compile("[A-Za-z0-9][A-Za-z0-9._-]{0,248}")
_RESERVED_TOPIC_PATTERN = re.compile(
    r"[^.]+\.(decisions|outcomes|lifecycles|subscribers|failed-events|policies\..+)"
)
"""Matches the topics of every namespace, since one foreign record can halt a topic's readers."""
_LIST_KEYS = ("tenant", "lane", "merchant", "action", "state", "secret_env")

type Names = Annotated[tuple[Annotated[str, Meta(min_length=1)], ...], Meta(min_length=1)]


class _SinkConfig(Struct, frozen=True, kw_only=True):
    start: Any
    """A `Start`. msgspec cannot convert a union of literals and datetime."""
    tenant: Names | None = None
    lane: Names | None = None
    merchant: Names | None = None
    action: Names | None = None
    state: Names | None = None
    view: Literal["merchant", "full"] | None = None

    @property
    def has_merchant_view(self) -> bool:
        return self.merchant is not None and self.view != "full"


class WebhookConfig(_SinkConfig, frozen=True, kw_only=True):
    url: str
    secret_env: Names
    timeout_seconds: Annotated[float, Meta(gt=0, le=MAX_TIMEOUT_SECONDS)] = 15
    set_aside_seconds: Annotated[float, Meta(ge=0)] = 3600
    max_consecutive_set_aside: Annotated[int, Meta(ge=0)] = 10
    allow_http: bool = False

    @property
    def destination(self) -> str:
        """The URL's origin. The user information, the path and the query can hold credentials."""
        url = httpx2.URL(self.url)
        return f"{url.scheme}://{url.netloc.decode()}"


class TopicConfig(_SinkConfig, frozen=True, kw_only=True):
    topic: str
    retention_days: Annotated[float, Meta(ge=0.01, le=36500)] = 7
    partitions: Annotated[int, Meta(ge=1, le=MAX_PARTITIONS)] | None = None

    @property
    def destination(self) -> str:
        return f"topic {self.topic}"


type SinkConfig = WebhookConfig | TopicConfig


def read_sinks(file: str | Path, names: Collection[str] | None = None) -> dict[str, SinkConfig]:
    """Returns the sinks of `file` by name, or only those in `names`. Raises `InputError`."""
    try:
        sinks = parse_sinks(Path(file).read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"cannot read file {file}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"file {file} is not UTF-8 text; save the file as UTF-8") from None
    except InputError as error:
        raise InputError(f"{file}: {error}") from None
    if names is None:
        return sinks
    selected_names = [names] if isinstance(names, str) else names
    _check_names(f"{file}: unknown sink", selected_names, sinks)
    return {name: sinks[name] for name in selected_names}


def parse_sinks(text: str) -> dict[str, SinkConfig]:
    try:
        document = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"invalid TOML: {error}") from None
    _check_names("unknown top-level key", document, ["sinks"])
    tables = document.get("sinks")
    if not (tables and isinstance(tables, dict)):
        raise InputError("no sink is defined; add a table such as [sinks.kitchen]")
    sinks = {}
    for name, table in tables.items():
        if not _SINK_NAME_PATTERN.fullmatch(name):
            hint = "use up to 64 characters of A-Z, a-z, 0-9, _ and -"
            raise InputError(f"invalid sink name {truncate_text(name)!r}: {hint}")
        try:
            sinks[name] = _parse_sink(table)
        except InputError as error:
            raise InputError(f"sinks.{name}: {error}") from None
    return sinks


def _parse_sink(table: object) -> SinkConfig:
    if not isinstance(table, dict):
        raise InputError("expected a table; write each sink as [sinks.NAME], with its keys below")
    all_keys = {*WebhookConfig.__struct_fields__, *TopicConfig.__struct_fields__}
    _check_names("unknown key", table, all_keys)
    if ("url" in table) == ("topic" in table):
        raise InputError("set exactly one of url, for a webhook, and topic")
    config_type: type[SinkConfig] = WebhookConfig if "url" in table else TopicConfig
    if other_keys := table.keys() - config_type.__struct_fields__:
        required_key = "topic" if "url" in table else "url"
        raise InputError(f"key {min(other_keys)} applies only to a sink with a {required_key}")
    values = table | {"start": _parse_start(table.get("start"))}
    for key in table.keys() & _LIST_KEYS:
        values[key] = table[key] if isinstance(table[key], list) else [table[key]]
    try:
        config = msgspec.convert(values, config_type)
    except msgspec.ValidationError as error:
        message, _, location = str(error).partition(" - at `$.")
        key = re.split(r"[\[`]", location)[0]
        raise InputError(f"invalid {key}: {message}" if key else message) from None
    _check_filters(config)
    if isinstance(config, WebhookConfig):
        _check_webhook(config)
    else:
        _check_topic(config.topic)
    return config


def _check_names(problem: str, names: Iterable[str], known_names: Collection[str]) -> None:
    for name in names:
        if name not in known_names:
            matches = get_close_matches(name.lower(), known_names, 1)
            expected_names = ", ".join(sorted(known_names))
            hint = f"did you mean {matches[0]}?" if matches else f"expected {expected_names}"
            raise InputError(f"{problem} {truncate_text(name)!r}; {hint}")


def _parse_start(value: object) -> Start:
    if value == "earliest":
        return "earliest"
    if value == "latest":
        return "latest"
    if isinstance(value, datetime) or (isinstance(value, str) and value[:1].isdigit()):
        return to_datetime(read_time("start", value))
    actual = "missing" if value is None else repr(truncate_text(str(value)))
    raise InputError(
        f'start is {actual}; expected "earliest" to deliver every past outcome, "latest" to skip '
        "them, or a time such as 2027-01-04T12:00:00Z"
    )


def _check_filters(config: SinkConfig) -> None:
    if config.merchant and len(config.tenant or ()) != 1:
        raise InputError("merchant needs exactly one tenant, as tenants can reuse a merchant id")
    if config.view == "merchant" and not config.merchant:
        raise InputError('view = "merchant" needs a merchant filter')
    # A name in the wrong case would match no outcome, and the sink would skip events silently.
    for key, names, convert_case in (
        ("action", config.action, str.upper),
        ("state", config.state, str.lower),
    ):
        for name in names or ():
            expected_names = re.findall(r"[^\s,;]+", convert_case(name))
            if expected_names != [name]:
                raise InputError(f"{key} {name!r} matches no outcome; write {expected_names}")


def _check_webhook(config: WebhookConfig) -> None:
    """Checks the URL and the variable names. No message quotes them, as they can hold secrets."""
    try:
        url = httpx2.URL(config.url)
        is_valid = url.scheme in ("http", "https") and url.host and 0 < (url.port or 1) < 2**16
    except httpx2.InvalidURL, ValueError:
        is_valid = False
    if not is_valid or re.search(r"\s", config.url):
        raise InputError("url is invalid; expected a URL such as https://example.com/hooks/orders")
    if url.scheme == "http" and not (config.allow_http or is_loopback(url.host)):
        raise InputError("url is unencrypted and not loopback; use https, or set allow_http = true")
    if not all(map(_VARIABLE_PATTERN.fullmatch, config.secret_env)):
        hint = "the name of the environment variable that holds the secret, such as KITCHEN_SECRET"
        raise InputError(f"secret_env is invalid; expected {hint}")


def _check_topic(name: str) -> None:
    if not _TOPIC_PATTERN.fullmatch(name):
        hint = "use up to 249 characters of A-Z, a-z, 0-9, ., _ and -; begin with a letter or digit"
        raise InputError(f"invalid topic {truncate_text(name)!r}: {hint}")
    if _RESERVED_TOPIC_PATTERN.fullmatch(name):
        namespace = name.partition(".")[0]
        raise InputError(
            f"topic {name} is reserved for the namespace {namespace}; "
            f"use another name, such as {namespace}.events"
        )
