"""Issues and verifies the API's bearer tokens, which are JWTs."""

import os
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, Self

import jwt
from jwt.utils import base64url_encode

from ...schemas.codecs.json_decision import read_id
from ...schemas.errors import InputError
from ...schemas.messages.validation import check_id
from ..settings import Settings
from .callers import PARTY_ROLES, ROLES, Caller, Role
lazy from .problems import create_unauthorized
lazy from .signing_keys import SigningKeys

MIN_SECRET_BYTES = 32
_SECRET_ALGORITHM = "HS256"
_SECRET_HINT = "set ORDERLANE_API_SECRET, for example to the output of `openssl rand -hex 32`"
_CLOCK_SKEW_SECONDS = 30
"""The tolerance for `nbf` and `iat`. A token is never accepted after `exp`."""
_MAX_CACHED_TOKENS = 4096
CACHE_SECONDS = 10
"""A verified token is verified again after this time, so a withdrawn key stops working."""


@dataclass(frozen=True)
class TokenSettings:
    secret: str | None = field(repr=False)
    jwks: str | None
    issuer: str | None

    @classmethod
    def load(cls, secret: str | None, jwks: str | None, issuer: str | None) -> Self:
        """Reads each unset argument from its `ORDERLANE_API_*` variable."""
        secret = secret or os.environ.get("ORDERLANE_API_SECRET") or None
        if secret and (byte_count := len(os.fsencode(secret))) < MIN_SECRET_BYTES:
            problem = f"the API secret has {byte_count} bytes, expected {MIN_SECRET_BYTES} or more"
            raise InputError(f"{problem}; {_SECRET_HINT}")
        jwks = jwks or os.environ.get("ORDERLANE_API_JWKS") or None
        return cls(secret, jwks, issuer or os.environ.get("ORDERLANE_API_ISSUER") or None)


def token(
    *,
    tenant: str,
    role: Role,
    subject: str | None = None,
    lane: str | None = None,
    expires: timedelta = timedelta(hours=1),
    secret: str | None = None,
    issuer: str | None = None,
    settings: Settings | None = None,
) -> str:
    """Returns a token for the namespace's API. No server is contacted.

    A merchant, courier or customer needs `subject`, its id, and `lane`. For another role, `lane`
    limits the token to that lane. `secret` and `issuer` default to their environment variables.
    """
    token_settings = TokenSettings.load(secret, None, issuer)
    if token_settings.secret is None:
        raise InputError(f"there is no secret to sign the token with; {_SECRET_HINT}")
    if expires < timedelta(seconds=1):
        raise InputError(f"expires is {expires}, expected one second or more")
    claims = {
        "tenant": tenant,
        "role": role,
        "sub": subject,
        "lane": lane,
        "iss": token_settings.issuer,
        "aud": (settings or Settings()).namespace,
        "exp": int(time.time() + expires.total_seconds()),
    }
    _parse_claims(claims)
    set_claims = {name: value for name, value in claims.items() if value is not None}
    return jwt.encode(set_claims, _load_secret(token_settings.secret))


class TokenVerifier:
    def __init__(self, token_settings: TokenSettings, namespace: str) -> None:
        """Raises `InputError` unless `token_settings` has a secret, or keys and their issuer."""
        secret, jwks = token_settings.secret, token_settings.jwks
        self._issuer = token_settings.issuer
        if not (secret or jwks):
            raise InputError(f"the API cannot verify tokens; {_SECRET_HINT}, or ORDERLANE_API_JWKS")
        if jwks and not self._issuer:
            raise InputError("ORDERLANE_API_JWKS needs ORDERLANE_API_ISSUER, the tokens' `iss`")
        self._secret = _load_secret(secret) if secret else None
        self._keys = SigningKeys(jwks) if jwks else None
        self._namespace = namespace
        self._verified: dict[str, tuple[Caller, float]] = {}

    async def verify_token(self, encoded_token: str) -> Caller:
        """Returns the caller that `encoded_token` identifies, or raises a 401 `Problem`."""
        now = time.time()
        if (entry := self._verified.get(encoded_token)) and now < entry[1]:
            return entry[0]
        try:
            caller = _parse_claims(await self._decode_claims(encoded_token))
            if now >= caller.expires_at:
                raise InputError("it has expired")
        except (jwt.PyJWTError, ValueError, TypeError, OverflowError, RecursionError) as error:
            raise create_unauthorized(f"The token is invalid: {error}.") from None
        if len(self._verified) >= _MAX_CACHED_TOKENS:
            self._verified.clear()
        self._verified[encoded_token] = caller, min(caller.expires_at, now + CACHE_SECONDS)
        return caller

    async def _decode_claims(self, encoded_token: str) -> dict[str, Any]:
        # The key determines the algorithm, so a public key can never be used as a secret.
        header = jwt.get_unverified_header(encoded_token)
        key: jwt.PyJWK | None
        if header.get("alg") == _SECRET_ALGORITHM:
            key = self._secret
        else:
            key = await self._keys.find_key(header.get("kid")) if self._keys else None
        if key is None:
            raise InputError("no configured key matches its `alg` and `kid`")
        return jwt.decode(
            encoded_token,
            key,
            [key.algorithm_name],
            options={"require": ["exp"], "enforce_minimum_key_length": True},
            audience=self._namespace,
            issuer=self._issuer,
            leeway=_CLOCK_SKEW_SECONDS,
        )


def _load_secret(secret: str) -> jwt.PyJWK:
    encoded_secret = base64url_encode(os.fsencode(secret)).decode()
    return jwt.PyJWK({"kty": "oct", "k": encoded_secret}, _SECRET_ALGORITHM)


def _parse_claims(claims: Mapping[str, Any]) -> Caller:
    if (role := claims.get("role")) not in ROLES:
        raise InputError(f"role must be one of {', '.join(ROLES)}")
    is_party = role in PARTY_ROLES
    tenant = _read_claim(claims, "tenant", role)
    lane = _read_claim(claims, "lane", role) if is_party or claims.get("lane") is not None else None
    party_id = _read_claim(claims, "sub", role) if is_party else None
    return Caller(tenant, role, lane, party_id, float(claims["exp"]))


def _read_claim(claims: Mapping[str, Any], name: str, role: str) -> str:
    label = "the subject (sub)" if name == "sub" else name
    if not isinstance(value := claims.get(name), str):
        raise InputError(f"{label} must be set to text for the role {role}")
    check_id(label, read_id(label, value))
    return value
