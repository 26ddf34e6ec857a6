"""Issuing and verifying tokens, with a secret and with a JWKS."""

import asyncio
import json
import time
from base64 import urlsafe_b64encode
from datetime import timedelta
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread
from types import SimpleNamespace

import jwt
import pytest
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa
from jwt.algorithms import get_default_algorithms

from orderlane import streams
from orderlane.schemas.errors import InputError, UnavailableError
from orderlane.streams.api import signing_keys, tokens
from orderlane.streams.api.problems import Problem
from orderlane.streams.api.tokens import TokenSettings, TokenVerifier
from tests.support.api import SECRET

pytestmark = pytest.mark.filterwarnings("error")

SETTINGS = streams.Settings(namespace="shop")
ISSUER = "identity-provider"
CLAIMS = {"tenant": "t", "role": "courier", "sub": "c", "lane": "l", "aud": "shop", "iss": ISSUER}


def encode_base64(data):
    return urlsafe_b64encode(data).decode().rstrip("=")


def build_secret_jwk(secret=SECRET):
    return {"kty": "oct", "k": encode_base64(secret.encode())}


def generate_key(key_id, algorithm="ES256", key_size=2048):
    """Returns a private key for signing, and its public JWK."""
    key = {
        "ES256": lambda: ec.generate_private_key(ec.SECP256R1()),
        "RS256": lambda: rsa.generate_private_key(65537, key_size),
        "EdDSA": ed25519.Ed25519PrivateKey.generate,
    }[algorithm]()
    to_jwk = get_default_algorithms()[algorithm].to_jwk
    private_jwk, public_jwk = (
        to_jwk(item, as_dict=True) | {"kid": key_id} for item in (key, key.public_key())
    )
    return jwt.PyJWK(private_jwk), public_jwk


def sign_token(key=None, **claims):
    """A claim of None is omitted."""
    key = key or jwt.PyJWK(build_secret_jwk())
    claims = CLAIMS | {"exp": int(time.time()) + 3600} | claims
    payload = {name: value for name, value in claims.items() if value is not None}
    return jwt.encode(payload, key, headers={"kid": key.key_id} if key.key_id else None)


def replace_header(token, signature=None, **header):
    _, payload, old_signature = token.split(".")
    signature = old_signature if signature is None else signature
    return ".".join([encode_base64(json.dumps(header).encode()), payload, signature])


def create_verifier(secret=SECRET, jwks=None, issuer=ISSUER):
    return TokenVerifier(TokenSettings.load(secret, jwks and str(jwks), issuer), "shop")


def verify_token(verifier, token):
    return asyncio.run(verifier.verify_token(token))


def assert_unauthorized(verifier, token, expected_text=""):
    with pytest.raises(Problem) as raised:
        verify_token(verifier, token)
    details = raised.value.details
    assert (details.status, raised.value.headers) == (401, {"WWW-Authenticate": "Bearer"})
    assert expected_text in details.detail
    assert token not in details.detail


@pytest.fixture
def clock(monkeypatch):
    """Adds `clock.offset` seconds to the time that the token cache and the key cache read."""
    clock = SimpleNamespace(offset=0)
    clock.time = clock.monotonic = lambda: time.time() + clock.offset
    for module in tokens, signing_keys:
        monkeypatch.setattr(module, "time", clock)
    return clock


@pytest.fixture
def provider():
    """Serves `provider.keys` on loopback, with the status `provider.status`."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.request_count += 1
            self.send_response(server.status)
            self.end_headers()
            self.wfile.write(json.dumps({"keys": server.keys}).encode())

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.keys, server.status, server.request_count = [], 200, 0
        server.url = f"http://127.0.0.1:{server.server_port}/keys"
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_issued_token_identifies_its_caller(monkeypatch):
    monkeypatch.setenv("ORDERLANE_API_SECRET", SECRET)
    monkeypatch.setenv("ORDERLANE_API_ISSUER", ISSUER)
    for role, subject, lane, expected_party_id in (
        ("service", None, None, None),
        ("reader", "dashboard", "mitte", None),
        ("merchant", "寿司/1", "mitte", "寿司/1"),
    ):
        token = streams.token(tenant="t", role=role, subject=subject, lane=lane, settings=SETTINGS)
        caller = verify_token(create_verifier(None, None, None), token)
        assert (caller.tenant, caller.role, caller.lane) == ("t", role, lane)
        assert caller.party_id == expected_party_id


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        ({"secret": None}, "set ORDERLANE_API_SECRET"),
        ({"secret": "x" * 31}, "has 31 bytes, expected 32"),
        ({"role": "admin"}, "role must be one of service, reader"),
        ({"role": "merchant", "lane": "l"}, r"subject \(sub\) must be set"),
        ({"role": "merchant", "subject": "m"}, "lane must be set"),
        ({"tenant": ""}, "tenant is empty"),
        ({"lane": ""}, "lane is empty"),
        ({"expires": timedelta(0)}, "one second or more"),
    ],
)
def test_token_rejects_invalid_arguments(arguments, expected_text):
    with pytest.raises(InputError, match=expected_text):
        streams.token(**{"tenant": "t", "role": "service", "secret": SECRET} | arguments)


def test_invalid_tokens_are_unauthorized():
    verifier, now, valid_token = create_verifier(), int(time.time()), sign_token()
    assert verify_token(verifier, valid_token).party_id == "c"
    assert verify_token(verifier, sign_token(aud=["other", "shop"], iat=now + 5)).party_id == "c"
    for claims, expected_text in (
        ({"exp": now - 3600}, "expired"),
        ({"exp": now - 1}, "expired"),
        ({"nbf": now + 3600}, "not yet valid"),
        ({"aud": "other"}, "Audience"),
        ({"iss": "other"}, "issuer"),
        ({"role": "admin"}, "role"),
        *(({name: None}, name) for name in (*CLAIMS, "exp")),
        *(({name: [1]}, "") for name in ("tenant", "role", "sub", "lane", "aud", "exp")),
        *(({"sub": value}, "sub") for value in ("", "\0", "\ud800", "x" * 201)),
        *(({"exp": value}, "") for value in ("never", float("nan"), float("inf"), 10**400)),
        ({"role": "service", "lane": ""}, "lane is empty"),
    ):
        assert_unauthorized(verifier, sign_token(**claims), expected_text)
    header, _, signature = valid_token.split(".")
    for token in (
        sign_token(jwt.PyJWK(build_secret_jwk(SECRET.upper()))),
        sign_token(generate_key("unknown")[0]),
        f"{header}.{sign_token(role='service').split('.')[1]}.{signature}",
        *(replace_header(valid_token, "", alg=name) for name in ("none", "None", "HS256", None)),
        replace_header(valid_token, alg=["HS256"]),
        replace_header(valid_token, alg="ES256", kid=[]),
        f"{encode_base64(b'[' * 20_000)}.e30.e30",
        "text",
        "ä.ö.ü",
    ):
        assert_unauthorized(verifier, token)


def test_cached_token_expires(clock):
    verifier, token = create_verifier(), sign_token(exp=int(time.time()) + 3600)
    clock.offset = 3600 - tokens.CACHE_SECONDS + 1
    assert verify_token(verifier, token) is verify_token(verifier, token)
    clock.offset = 3600
    assert_unauthorized(verifier, token, "expired")


def test_jwks_file_verifies_only_with_public_signing_keys(tmp_path):
    valid_keys = [generate_key(name, name) for name in ("ES256", "RS256", "EdDSA")]
    encryption_key, encryption_jwk = generate_key("encryption")
    short_key, short_jwk = generate_key("short", "RS256", 1024)
    secret_jwk = build_secret_jwk() | {"kid": "secret"}
    jwks = [*(jwk for _, jwk in valid_keys), encryption_jwk | {"use": "enc"}, short_jwk, secret_jwk]
    path = tmp_path / "keys.json"
    path.write_text(json.dumps({"keys": jwks}))
    verifier = create_verifier(None, path)
    for key, _ in valid_keys:
        token = sign_token(key)
        assert verify_token(verifier, token).party_id == "c"
        assert_unauthorized(verifier, sign_token(key, iss="other"))
        assert_unauthorized(verifier, replace_header(token, "", alg="none", kid=key.key_id))
    for key in encryption_key, generate_key("ES256")[0], jwt.PyJWK(secret_jwk):
        assert_unauthorized(verifier, sign_token(key))
    with pytest.warns(jwt.InsecureKeyLengthWarning):
        token = sign_token(short_key)
    assert_unauthorized(verifier, token)
    assert verify_token(create_verifier(SECRET, path), sign_token()).party_id == "c"


def test_jwks_server_rotates_keys_and_has_an_outage(provider, clock, caplog):
    (old_key, old_jwk), (new_key, new_jwk) = generate_key("old"), generate_key("new")
    old_token, new_token = sign_token(old_key), sign_token(new_key)
    provider.keys = [old_jwk]
    verifier = create_verifier(None, provider.url)
    assert verify_token(verifier, old_token).party_id == "c"
    assert_unauthorized(verifier, new_token)

    async def verify_concurrently():
        return await asyncio.gather(*(verifier.verify_token(new_token) for _ in range(20)))

    provider.keys, provider.request_count = [old_jwk, new_jwk], 0
    clock.offset += signing_keys.MIN_FETCH_INTERVAL_SECONDS + 1
    assert {caller.party_id for caller in asyncio.run(verify_concurrently())} == {"c"}
    assert_unauthorized(verifier, sign_token(generate_key("unknown")[0]))
    assert provider.request_count == 1

    provider.keys, provider.status = [new_jwk], 503
    clock.offset += 3 * signing_keys.MAX_AGE_SECONDS
    assert verify_token(verifier, old_token).party_id == "c"
    assert "keeping the previous keys" in caplog.text

    provider.status = 200
    clock.offset += 3 * signing_keys.MAX_AGE_SECONDS
    assert_unauthorized(verifier, old_token, "no configured key")
    assert verify_token(verifier, new_token).party_id == "c"


def test_serve_does_not_start_without_usable_keys(tmp_path, provider):
    """The server addresses are the test's own, and `serve` must fail before it uses them."""
    address = f"127.0.0.1:{provider.server_port}"
    settings = streams.Settings(kafka=address, database=f"postgresql://{address}/test")
    documents = {"text": "text", "list": [], "secret": {"keys": [build_secret_jwk()]}}
    for name, document in documents.items():
        (tmp_path / name).write_text(json.dumps(document))
    for arguments, expected_text in (
        ({}, "set ORDERLANE_API_SECRET.*or ORDERLANE_API_JWKS"),
        ({"secret": "short"}, "has 5 bytes"),
        ({"jwks": provider.url, "issuer": None}, "needs ORDERLANE_API_ISSUER"),
        ({"jwks": f"ftp://{address}/keys"}, "must be an https URL"),
        ({"jwks": "https://127.0.0.1:port/keys"}, "must be an https URL"),
        ({"jwks": str(tmp_path / "missing")}, "cannot read ORDERLANE_API_JWKS"),
        ({"jwks": str(tmp_path / "text")}, "not a JSON Web Key Set"),
        ({"jwks": str(tmp_path / "list")}, "not a JSON Web Key Set"),
        ({"jwks": str(tmp_path / "secret")}, "no public key"),
    ):
        with pytest.raises(InputError, match=expected_text):
            streams.serve(port=0, settings=settings, **{"issuer": ISSUER} | arguments)
    provider.status = 503
    with pytest.raises(UnavailableError, match="cannot read ORDERLANE_API_JWKS"):
        streams.serve(port=0, jwks=provider.url, issuer=ISSUER, settings=settings)


def test_jwks_without_tls_must_be_on_loopback(provider, monkeypatch):
    monkeypatch.setattr(signing_keys, "is_loopback", lambda _: False)
    with pytest.raises(InputError, match="must be an https URL"):
        create_verifier(None, provider.url)
    assert provider.request_count == 0
