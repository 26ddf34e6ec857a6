"""Obtains OAUTHBEARER tokens from the callback that the properties file names."""

import logging
import time
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, cast

from ...schemas.errors import AccessError
from ..runtime.function_loader import load_function
from ..settings import Settings

CALLBACK_PROPERTY = "oauth_cb"

_MAX_CACHE_SECONDS = 60
"""The maximum time for which a revoked token is reused."""
_RETRY_SECONDS = 2
_MIN_EXPIRY_IN_MILLISECONDS = 10**11
"""A larger expiry is in milliseconds, as from MSK's signer. 10**11 seconds is the year 5138."""

log = logging.getLogger("orderlane")


class Token(NamedTuple):
    """The tuple that confluent-kafka expects from its `oauth_cb`."""

    value: str
    expires_at: float
    """The expiry time, in seconds since 1970."""
    principal: str
    extensions: dict[str, str]

    def __repr__(self) -> str:
        return f"<Token expires_at={self.expires_at}>"


class TokenProvider:
    """Caches a token for all the Kafka clients of a process, many of which are short-lived."""

    def __init__(self, name: str, callback: Callable[..., Any], config: str | None) -> None:
        self._name, self._callback, self._config = name, callback, config
        # `_token` has no lock, which could be held across a fork. A race only repeats `callback`.
        self._token: Token | None = None
        self._refresh_at = 0.0

    def get_token(self) -> Token:
        """Returns a token. Raises `AccessError` only if the callback has never succeeded."""
        is_refresh_due = time.monotonic() >= self._refresh_at
        # librdkafka compares the expiry with the wall clock, which can jump.
        if self._token is None or is_refresh_due or time.time() >= self._token.expires_at:
            try:
                token = self._request_token()
                # librdkafka refreshes after 80% of the lifetime, and must then get a new token.
                cache_seconds = min((token.expires_at - time.time()) / 2, _MAX_CACHE_SECONDS)
            except AccessError as error:
                if self._token is None:
                    raise
                log.warning("cannot refresh the OAuth token: %s; retrying", error)
                # Constructing a client requires an unexpired token, so extend the previous token.
                # The broker validates the token, and a rejection is retried like any other outage.
                expires_at = max(self._token.expires_at, time.time() + 2 * _RETRY_SECONDS)
                token, cache_seconds = self._token._replace(expires_at=expires_at), _RETRY_SECONDS
            self._token, self._refresh_at = token, time.monotonic() + cache_seconds
        return self._token

    def _request_token(self) -> Token:
        prefix = f"Kafka: the token callback {self._name}"
        try:
            result = self._callback(self._config)
        except Exception as error:
            text = str(error).replace(self._config, "…") if self._config else str(error)
            raise AccessError(f"{prefix} raised {type(error).__name__}: {text}") from None
        match result:
            case (str(value), int() | float() as expires_at):
                token = Token(value, expires_at, "", {})
            case (str(value), int() | float() as expires_at, str(principal)):
                token = Token(value, expires_at, principal, {})
            case (str(value), int() | float() as expires_at, str(principal), {**extensions}):
                token = Token(value, expires_at, principal, cast(dict[str, str], extensions))
            case _:
                raise AccessError(
                    f"{prefix} returned an invalid {type(result).__name__}; expected (token, "
                    "expires_at) or (token, expires_at, principal, extensions)"
                )
        if token.expires_at > _MIN_EXPIRY_IN_MILLISECONDS:
            token = token._replace(expires_at=token.expires_at / 1000)
        if not token.expires_at > time.time():
            raise AccessError(
                f"{prefix} returned expires_at={token.expires_at}, which is in the past; "
                "expected seconds since 1970, not a duration"
            )
        return token


def get_token_provider(settings: Settings, properties: Mapping[str, str]) -> TokenProvider | None:
    """Returns the cached provider for the callback in `properties`, or None without a callback."""
    if not (settings.kafka_config and (name := properties.get(CALLBACK_PROPERTY))):
        return None
    config = properties.get("sasl.oauthbearer.config")
    return _create_provider(Path(settings.kafka_config), name, config)


@cache
def _create_provider(path: Path, name: str, config: str | None) -> TokenProvider:
    callback = load_function(name, f"{path}: {CALLBACK_PROPERTY}", [path.parent])
    return TokenProvider(name, callback, config)
