"""Parses the TLS and SASL connection properties in the file that ORDERLANE_KAFKA_CONFIG names.

The file contains secrets, so errors include no value, and no name that could be part of a value.
"""

import os
import re
from difflib import get_close_matches
from pathlib import Path

import javaproperties

from ...schemas.errors import InputError
from .oauth import CALLBACK_PROPERTY

MAX_FILE_BYTES = 1024 * 1024

_CONNECTION_PROPERTY = re.compile(
    r"(ssl|sasl|socket|https|enable\.ssl|enable\.sasl)\.[a-z0-9.]+|security\.protocol"
    r"|bootstrap\.servers|client\.(id|rack|dns\.lookup)|broker\.address\.family"
    r"|connections\.max\.idle\.ms|metadata\.max\.age\.ms|receive\.message\.max\.bytes"
    f"|{CALLBACK_PROPERTY}"
)
# Providers' sample files set these properties. They are ignored, because exactly-once processing
# depends on Orderlane's own values.
_IGNORED_PROPERTY = re.compile(
    r"acks|retries|partitioner|(auto|enable|fetch|group|heartbeat|isolation|key|linger|max|request"
    r"|session|value|batch|buffer|compression|delivery|partitioner|retry|transactional"
    r"|schema\.registry|basic\.auth)\.[a-z.]+"
)
_COMMON_PROPERTIES = (
    *("bootstrap.servers", "security.protocol", "ssl.ca.location"),
    *("sasl.mechanism", "sasl.username", "sasl.password", CALLBACK_PROPERTY),
)
_EMBEDDED_PROPERTY = re.compile(r"(sasl|ssl)\.(password|username|jaas|key|oauth)[a-z.]*\s*[=:]")
_JAAS_OPTION = re.compile(
    r"""\b(username|password)\s*=\s*(?:"((?:\\.|[^"\\])*)"|'((?:\\.|[^'\\])*)'|([^\s;"']+))"""
)
_PATH_PROPERTIES = (
    "ssl.ca.location",
    "ssl.certificate.location",
    "ssl.crl.location",
    "ssl.key.location",
    "ssl.keystore.location",
)
_PROTOCOLS_BY_PREFIX = {"sasl.": ("sasl_ssl", "sasl_plaintext"), "ssl.": ("sasl_ssl", "ssl")}


def read_properties(path: Path) -> dict[str, str]:
    """Returns librdkafka properties. Java properties are translated where an equivalent exists."""
    properties: dict[str, str] = {}
    for line_number, name, value in _read_entries(path):
        location = f"{path} line {line_number}"
        if _EMBEDDED_PROPERTY.search(value):
            raise InputError(f"{location} contains two properties; expected one per line")
        if _CONNECTION_PROPERTY.fullmatch(name):
            properties[name] = value
        elif not _IGNORED_PROPERTY.fullmatch(name):
            hint = "write security.protocol, ssl.* or sasl.* as name=value"
            if matches := get_close_matches(name[:100].lower(), _COMMON_PROPERTIES, 1, 0.85):
                hint = f"did you mean {matches[0]}?"
            raise InputError(f"{location} is not a Kafka connection property; {hint}")
    _resolve_mechanism(properties, path)
    _translate_java_properties(properties, path)
    protocol = properties.get("security.protocol", "").lower()
    if protocol not in ("", "plaintext", "ssl", "sasl_plaintext", "sasl_ssl"):
        raise InputError(
            f"{path}: security.protocol must be SASL_SSL, SSL, SASL_PLAINTEXT or PLAINTEXT, "
            "with no quotes and no comment in the value"
        )
    for prefix, protocols in _PROTOCOLS_BY_PREFIX.items():
        # Without a matching `security.protocol`, librdkafka would silently connect in plaintext.
        has_prefix = any(name.startswith(prefix) for name in properties)
        if has_prefix and protocol not in protocols and (prefix == "sasl." or not protocol):
            choices = " or ".join(map(str.upper, protocols))
            raise InputError(f"{path} has {prefix}* settings; add security.protocol={choices}")
    for name in _PATH_PROPERTIES:
        if properties.get(name) == "":
            del properties[name]
        elif properties.get(name, "probe") != "probe":
            # `Path` methods raise for an unknown user or an inaccessible directory.
            properties[name] = str(path.parent / os.path.expanduser(properties[name]))  # noqa: PTH111
            if not os.access(properties[name], os.R_OK):
                raise InputError(f"{path}: {name}={properties[name]} is not readable")
    return properties


def redact_secrets(message: str, properties: dict[str, str]) -> str:
    for name, value in properties.items():
        if value and re.search("password|secret|pem|config|passphrase|private", name):
            message = message.replace(value, "…")
    return message


def _read_entries(path: Path) -> list[tuple[int, str, str]]:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
        if len(content) > MAX_FILE_BYTES:
            raise InputError(f"file {path} is larger than 1 MiB, the limit for a properties file")
        elements = list(javaproperties.parse(content.decode("utf-8-sig")))
    except OSError as error:
        raise InputError(f"cannot read file {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"file {path} is not UTF-8 text; save the file as UTF-8") from None
    except javaproperties.InvalidUEscapeError:
        hint = "double each literal backslash"
        raise InputError(f"file {path} has an invalid \\u escape; {hint}") from None
    entries, line_number = [], 1
    for element in elements:
        if isinstance(element, javaproperties.KeyValue):
            entries.append((line_number, element.key, element.value.strip()))
        line_number += len(element.source.splitlines())
    return entries


def _resolve_mechanism(properties: dict[str, str], path: Path) -> None:
    """Sets `sasl.mechanism` from `sasl.mechanisms` or from the presence of a token callback.

    Raises `InputError` if an OAuth mechanism has no token source.
    """
    if alias := properties.pop("sasl.mechanisms", None):
        properties.setdefault("sasl.mechanism", alias)
    if not properties.get(CALLBACK_PROPERTY):
        properties.pop(CALLBACK_PROPERTY, None)
    mechanism = properties.get("sasl.mechanism", "").upper()
    if CALLBACK_PROPERTY in properties:
        if mechanism not in ("", "OAUTHBEARER"):
            raise InputError(f"{path} has {CALLBACK_PROPERTY}; set sasl.mechanism=OAUTHBEARER")
        properties["sasl.mechanism"] = "OAUTHBEARER"
    elif mechanism in ("OAUTHBEARER", "AWS_MSK_IAM") and not (
        properties.get("sasl.oauthbearer.method", "").lower() == "oidc"
        or "enable.sasl.oauthbearer.unsecure.jwt" in properties
    ):
        raise InputError(
            f"{path} has no OAuth token source; set sasl.mechanism=OAUTHBEARER and "
            f"{CALLBACK_PROPERTY}=MODULE:FUNCTION, instead of any Java login module and handler"
        )


def _translate_java_properties(properties: dict[str, str], path: Path) -> None:
    if jaas := properties.pop("sasl.jaas.config", None):
        for name, *value_groups in _JAAS_OPTION.findall(jaas):
            properties[f"sasl.{name}"] = re.sub(r"\\(.)", r"\1", "".join(value_groups))
        if not properties.keys() >= {"sasl.username", "sasl.password"}:
            raise InputError(
                f'{path}: sasl.jaas.config requires username="..." and password="..."; '
                "for other login modules, use librdkafka's sasl.* settings"
            )
    if properties.get("ssl.endpoint.identification.algorithm") == "":
        properties["ssl.endpoint.identification.algorithm"] = "none"
    truststore_type = properties.pop("ssl.truststore.type", "").upper()
    if truststore_type == "PEM" and "ssl.truststore.location" in properties:
        properties["ssl.ca.location"] = properties.pop("ssl.truststore.location")
    if any(name.startswith("ssl.truststore.") for name in properties):
        hint = "export the CA with `keytool -exportcert -rfc`, and set ssl.ca.location to that file"
        raise InputError(f"{path} specifies a Java truststore, which is unsupported; {hint}")
    if properties.get("ssl.keystore.type", "").upper() == "PKCS12":
        del properties["ssl.keystore.type"]
