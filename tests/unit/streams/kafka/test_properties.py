"""Tests parsing of Kafka properties files in common formats. No test opens a connection."""

import secrets
import time

import pytest
from confluent_kafka import Producer

from orderlane.schemas.errors import AccessError, InputError
from orderlane.streams import Settings
from orderlane.streams.kafka.clients import build_client_properties, create_kafka_client

CONFIG = {
    "security.protocol": "SASL_SSL",
    "sasl.mechanism": "PLAIN",
    "sasl.username": "shop",
    "sasl.password": "sesame =#:;ö",
}
CANONICAL_TEXT = "".join(f"{name}={value}\n" for name, value in CONFIG.items())
PREFIX = "security.protocol=SASL_SSL\nsasl.mechanism=PLAIN\n"
JAAS = f"{PREFIX}sasl.jaas.config=org.apache.kafka.common.security.plain.PlainLoginModule required"
MULTILINE_JAAS = f'{JAAS} \\\n  username="shop" \\\n  password="sesame =#:;ö";\n'

SYNTAX_VARIANTS = {
    "BOM": "\ufeff" + CANONICAL_TEXT,
    "CRLF": CANONICAL_TEXT.replace("\n", "\r\n"),
    "CR": CANONICAL_TEXT.replace("\n", "\r"),
    "no last newline": CANONICAL_TEXT.rstrip(),
    "spaces": "".join(f"\t {name} = {value}  \n\n" for name, value in CONFIG.items()),
    "colons": "".join(f"{name}: {value}\n" for name, value in CONFIG.items()),
    "comments": f"# Staging\n! sasl.password=old\n{CANONICAL_TEXT}  #sasl.username=admin\n",
    "escapes": CANONICAL_TEXT.replace("ö", r"\u00f6").replace(" =#:", r" \=\#\:"),
    "a later line overrides": "sasl.password=old\n" + CANONICAL_TEXT,
    "JAAS": f'{JAAS} username="shop" password="sesame =#:;ö";',
    "JAAS, single quotes": f"{JAAS} password = 'sesame =#:;ö' username=shop;",
    "JAAS, continued": MULTILINE_JAAS,
    "JAAS, continued, CRLF": MULTILINE_JAAS.replace("\n", "\r\n"),
    "tuning": CANONICAL_TEXT
    + "acks=0\nenable.idempotence=false\nisolation.level=read_uncommitted\n",
    "more tuning": CANONICAL_TEXT
    + "delivery.timeout.ms=1\npartitioner=random\ntransactional.id=t\n",
}

INVALID_FILES = {
    "a misspelt prefix": (CANONICAL_TEXT + "sals.password=sesame", "mean sasl.password?"),
    "a misspelt protocol": (
        CANONICAL_TEXT.replace("security", "securty"),
        "mean security.protocol?",
    ),
    "capitals": (CANONICAL_TEXT + "SASL_PASSWORD=sesame", "mean sasl.password?"),
    "a stray password": (PREFIX + "sasl.password=\nsesame\n", "line 4"),
    "a stray password with dots": (PREFIX + "sasl.password=\nmy.sesame.word==\n", "line 4"),
    "a stray password with a space": (PREFIX + "sasl.password=\nmy.sesame word\n", "line 4"),
    "JAAS with no backslashes": (MULTILINE_JAAS.replace("\\", ""), "line 4"),
    "JAAS with no password": (f'{JAAS} username="sesame";', "sasl.jaas.config"),
    "JAAS with an open quote": (f'{JAAS} username="shop" password="sesame;', "sasl.jaas.config"),
    "two settings on a line": ("security.protocol=SASL_SSL sasl.password=sesame", "line 1"),
    "a backslash that joins lines": (
        PREFIX + "sasl.username=a\\\nsasl.password=sesame",
        "line 3",
    ),
    "no protocol for SASL": (CANONICAL_TEXT.partition("\n")[2], "security.protocol=SASL_SSL"),
    "quotes": (CANONICAL_TEXT.replace("SASL_SSL", '"SASL_SSL"'), "no quotes"),
    "a comment after a value": (CANONICAL_TEXT.replace("SASL_SSL", "SASL_SSL # TLS"), "no comment"),
    "no protocol for TLS": ("ssl.key.password=sesame", "security.protocol="),
    "SASL under SSL": (CANONICAL_TEXT.replace("SASL_SSL", "SSL"), "security.protocol=SASL_SSL"),
    "a missing authority": (CANONICAL_TEXT + "ssl.ca.location=nowhere.pem", "nowhere.pem"),
    "an unknown user's home directory": (
        CANONICAL_TEXT + "ssl.ca.location=~no-such-user/ca.pem",
        "ca.pem",
    ),
    "JKS": (
        CANONICAL_TEXT + "ssl.truststore.location=a.jks\nssl.truststore.password=sesame",
        "keytool",
    ),
    "a lone backslash": (PREFIX + r"sasl.password=sesame\user", "backslash"),
    "UTF-16": (CANONICAL_TEXT.encode("utf-16"), "UTF-8"),
    "Latin-1": (CANONICAL_TEXT.encode("latin-1"), "UTF-8"),
    "OAUTHBEARER with no callback": (PREFIX.replace("PLAIN", "OAUTHBEARER"), "oauth_cb="),
    "MSK's file for Java": (JAAS.replace("=PLAIN", "=AWS_MSK_IAM") + ";", "oauth_cb="),
    "a callback with a password mechanism": (CANONICAL_TEXT + "oauth_cb=a:b", "=OAUTHBEARER"),
    "too large": (CANONICAL_TEXT + "#" * 2**20, "1 MiB"),
}


@pytest.fixture
def create_settings(tmp_path):
    def write_properties(content, **settings):
        path = tmp_path / "kafka.properties"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return Settings(kafka_config=path, **settings)

    return write_properties


@pytest.mark.parametrize("text", SYNTAX_VARIANTS.values(), ids=SYNTAX_VARIANTS)
def test_each_syntax_variant_parses_to_the_same_properties(create_settings, text):
    assert create_settings(text).read_kafka_properties() == CONFIG


@pytest.mark.parametrize(("content", "hint"), INVALID_FILES.values(), ids=INVALID_FILES)
def test_an_invalid_file_is_reported_without_secrets(create_settings, content, hint):
    with pytest.raises(InputError) as exc_info:
        create_settings(content).read_kafka_properties()

    assert hint in str(exc_info.value)
    assert "kafka.properties" in str(exc_info.value)
    assert "sesame" not in str(exc_info.value)


@pytest.mark.parametrize(
    ("line", "hint"),
    [("sasl.pasword=sesame", "sasl.pasword"), ("sasl.mechanism=SCRAM-512", "SCRAM-512")],
)
def test_a_property_that_librdkafka_rejects_is_reported_without_secrets(
    create_settings, line, hint
):
    with pytest.raises(InputError, match=hint) as exc_info:
        create_kafka_client(
            Producer,
            create_settings(CANONICAL_TEXT + line, kafka="unused"),
            {"bootstrap.servers": ""},
        )

    assert "sesame" not in str(exc_info.value)


def test_a_jaas_password_may_contain_quotes_and_backslashes(create_settings):
    text = JAAS + r' username="shop" password="a\\"b\\\\c username=d";'

    properties = create_settings(text).read_kafka_properties()

    assert (properties["sasl.username"], properties["sasl.password"]) == (
        "shop",
        'a"b\\c username=d',
    )


def test_a_cloud_providers_sample_file_parses_unchanged(create_settings):
    password = "Endpoint=sb://shop.invalid/;SharedAccessKeyName=a;SharedAccessKey=b+/="
    text = f"""\
bootstrap.servers=broker.invalid:9093
{JAAS} username='$ConnectionString' password='{password}';
client.dns.lookup=use_all_dns_ips
connections.max.idle.ms=180000
metadata.max.age.ms=180000
session.timeout.ms=45000
acks=all
key.serializer=org.apache.kafka.common.serialization.StringSerializer
schema.registry.url=https://registry.invalid
basic.auth.credentials.source=USER_INFO
basic.auth.user.info=key:secret
"""

    assert create_settings(text).read_kafka_properties() == CONFIG | {
        "bootstrap.servers": "broker.invalid:9093",
        "sasl.username": "$ConnectionString",
        "sasl.password": password,
        "client.dns.lookup": "use_all_dns_ips",
        "connections.max.idle.ms": "180000",
        "metadata.max.age.ms": "180000",
    }


def test_the_kafka_setting_overrides_bootstrap_servers_in_the_file(create_settings):
    text = "bootstrap.servers=file:1"

    assert build_client_properties(create_settings(text))["bootstrap.servers"] == "file:1"
    assert (
        build_client_properties(create_settings(text, kafka="setting:1"))["bootstrap.servers"]
        == "setting:1"
    )


def test_paths_are_relative_to_the_file(create_settings, tmp_path):
    (tmp_path / "ca.pem").touch()

    for lines in (
        "ssl.ca.location=ca.pem",
        "ssl.truststore.type=PEM\nssl.truststore.location=ca.pem",
    ):
        properties = create_settings(CANONICAL_TEXT + lines).read_kafka_properties()

        assert properties == CONFIG | {"ssl.ca.location": str(tmp_path / "ca.pem")}


def test_an_empty_path_is_ignored(create_settings):
    assert create_settings(CANONICAL_TEXT + "ssl.ca.location=").read_kafka_properties() == CONFIG


@pytest.mark.parametrize("name", ["missing.properties", "."])
def test_an_unreadable_file_is_reported_with_its_path(tmp_path, name):
    with pytest.raises(InputError, match=f"cannot read file {tmp_path}"):
        Settings(kafka_config=tmp_path / name).read_kafka_properties()


@pytest.fixture
def load_callback(create_settings, tmp_path):
    """Returns the function that librdkafka would call, for a user's callback with this body."""

    def load(body):
        module = f"tokens_{secrets.token_hex(4)}"
        source = f"import itertools, time\ncalls = itertools.count()\ndef fetch(config): {body}"
        (tmp_path / f"{module}.py").write_text(source)
        text = (
            f"security.protocol=SASL_SSL\noauth_cb={module}:fetch\nsasl.oauthbearer.config=sesame"
        )
        return build_client_properties(create_settings(text, kafka="unused"))["oauth_cb"]

    return load


def test_a_token_is_cached_and_its_expiry_may_be_in_milliseconds(load_callback):
    callback = load_callback("return f'{config}-{next(calls)}', int(time.time() + 900) * 1000")

    (first, expires_at, *_), (second, *_) = callback(None), callback(None)

    assert first == second == "sesame-0"
    assert time.time() < expires_at <= time.time() + 900


@pytest.mark.parametrize(
    ("body", "error_type", "hint"),
    [
        ("return 'sesame'", AccessError, "invalid str"),
        ("return 'sesame', 900", AccessError, "not a duration"),
        ("raise KeyError(config)", AccessError, "raised KeyError"),
        ("return return", InputError, "oauth_cb cannot load"),
    ],
)
def test_a_failing_callback_is_reported_without_secrets(load_callback, body, error_type, hint):
    with pytest.raises(error_type, match=hint) as exc_info:
        load_callback(body)

    assert "sesame" not in str(exc_info.value)
