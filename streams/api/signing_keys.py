"""Reads an identity provider's public keys from a JWKS, and keeps them current."""

import asyncio
import logging
import time
from contextlib import suppress
from pathlib import Path

import httpx2
import jwt

from ...schemas.errors import InputError, OrderlaneError, UnavailableError
from ..runtime.addresses import is_loopback

MAX_AGE_SECONDS = 60
MIN_FETCH_INTERVAL_SECONDS = 5
FETCH_TIMEOUT_SECONDS = 5

log = logging.getLogger("orderlane")


class SigningKeys:
    def __init__(self, location: str) -> None:
        """Reads the keys at `location`: an HTTPS URL, a loopback HTTP URL or a file path."""
        self._location = _parse_url(location) if "://" in location else Path(location)
        self._keys = self._fetch_keys()
        self._fetched_at = time.monotonic()
        self._refresh: asyncio.Task[None] | None = None

    async def find_key(self, key_id: str | None) -> jwt.PyJWK | None:
        """Returns the key `key_id`. An unknown id waits for a refresh, as after a key rotation."""
        is_known, age = key_id in self._keys, time.monotonic() - self._fetched_at
        max_age = MAX_AGE_SECONDS if is_known else MIN_FETCH_INTERVAL_SECONDS
        if age > max_age and self._refresh is None:
            self._refresh = asyncio.create_task(self._refresh_keys())
        # After an idle period the keys can be arbitrarily old, and may have been withdrawn.
        if self._refresh and (not is_known or age > 2 * MAX_AGE_SECONDS):
            await asyncio.shield(self._refresh)
        return self._keys.get(key_id)

    async def _refresh_keys(self) -> None:
        try:
            # The HTTP client's timeout applies to each read, and not to the whole response.
            async with asyncio.timeout(FETCH_TIMEOUT_SECONDS):
                self._keys = await asyncio.to_thread(self._fetch_keys)
        except TimeoutError:
            log.warning("reading ORDERLANE_API_JWKS timed out; keeping the previous keys")
        except OrderlaneError as error:
            log.warning("%s; keeping the previous keys", error)
        finally:
            self._fetched_at, self._refresh = time.monotonic(), None

    def _fetch_keys(self) -> dict[str | None, jwt.PyJWK]:
        document = _read_document(self._location)
        try:
            key_set = jwt.PyJWKSet.from_json(document.decode("utf-8-sig"))
            keys = {key.key_id: key for key in key_set if _is_public_signing_key(key)}
        except (jwt.PyJWTError, ValueError, TypeError, AttributeError) as error:
            raise InputError(f"ORDERLANE_API_JWKS is not a JSON Web Key Set: {error}") from None
        if not keys:
            raise InputError("ORDERLANE_API_JWKS has no public key for signatures")
        return keys


def _parse_url(location: str) -> httpx2.URL:
    with suppress(httpx2.InvalidURL):
        url = httpx2.URL(location)
        if url.scheme == "https" or (url.scheme == "http" and is_loopback(url.host)):
            return url
    raise InputError("ORDERLANE_API_JWKS must be an https URL, or the path of a file")


def _read_document(location: httpx2.URL | Path) -> bytes:
    try:
        if isinstance(location, Path):
            return location.read_bytes()
        # Without TLS, a proxy from the environment could replace the keys.
        uses_tls = location.scheme == "https"
        response = httpx2.get(location, timeout=FETCH_TIMEOUT_SECONDS, trust_env=uses_tls)
        return response.raise_for_status().content
    except (httpx2.HTTPError, OSError) as error:
        error_class = InputError if isinstance(location, Path) else UnavailableError
        raise error_class(f"cannot read ORDERLANE_API_JWKS: {error}") from None


def _is_public_signing_key(key: jwt.PyJWK) -> bool:
    # A published symmetric key would let anyone sign tokens.
    return key.key_type != "oct" and key.public_key_use != "enc"
