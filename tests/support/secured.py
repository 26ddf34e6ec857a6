"""A real broker that requires TLS, and authenticates with SASL or a client certificate."""

from datetime import UTC, datetime, timedelta

import trustme
from confluent_kafka import KafkaException
from confluent_kafka.admin import (
    AdminClient,
    ScramCredentialInfo,
    ScramMechanism,
    UserScramCredentialUpsertion,
)
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.serialization import pkcs12

from orderlane.compose.kafka import Kafka
from orderlane.compose.ports import HOST

USER = "shop"
PASSWORD = "s3cret pa=ss;wörd#1"
PLAIN_PASSWORD = "s3cret-for-plain"

_LISTENERS = {
    "SECURED": "SASL_SSL",
    "CONTROLLER": "PLAINTEXT",
    "MISNAMED": "SASL_SSL",
    "MUTUAL": "SSL",
    "LEGACY": "SSL",
    "OAUTH": "SASL_SSL",
}
_MODULES = "org.apache.kafka.common.security"


class SecuredKafka(Kafka):
    """MISNAMED presents another host's trusted certificate. MUTUAL requires a client certificate.

    LEGACY's CA fails strict X.509 verification. OAUTH accepts unsecured JWTs, and closes a
    connection that is used after its token has expired.
    """

    port_count = len(_LISTENERS)

    def __init__(self, home):
        super().__init__(home, {})
        self.authority = trustme.CA()
        self.legacy_authority = create_legacy_authority()
        self.addresses = {}

    def add_scram_user(self):
        mechanism = ScramCredentialInfo(ScramMechanism.SCRAM_SHA_512, 4096)
        user = UserScramCredentialUpsertion(USER, mechanism, PASSWORD.encode())
        admin = self._create_admin_client()
        admin.alter_user_scram_credentials([user])[USER].result()

    def write_config(self, config, ports, data):
        self.addresses = {
            name: f"{HOST}:{port}" for name, port in zip(_LISTENERS, ports, strict=True)
        }
        listeners = [f"{name}://{address}" for name, address in self.addresses.items()]
        self.settings = {
            "listeners": ",".join(listeners),
            "advertised.listeners": ",".join(listeners),
            "listener.security.protocol.map": ",".join(map(":".join, _LISTENERS.items())),
            "inter.broker.listener.name": "SECURED",
            "sasl.enabled.mechanisms": "PLAIN,SCRAM-SHA-512",
            "sasl.mechanism.inter.broker.protocol": "PLAIN",
            "ssl.keystore.type": "PEM",
            "ssl.truststore.type": "PEM",
            "ssl.truststore.certificates": self.authority.cert_pem.bytes().decode(),
            "listener.name.mutual.ssl.client.auth": "required",
            **self._build_keystore_settings("", HOST),
            **self._build_keystore_settings("listener.name.misnamed.", "another.invalid"),
            **self._build_keystore_settings("listener.name.legacy.", HOST, self.legacy_authority),
            "listener.name.oauth.sasl.enabled.mechanisms": "OAUTHBEARER",
            "listener.name.oauth.oauthbearer.connections.max.reauth.ms": "3600000",
            "listener.name.oauth.oauthbearer.sasl.jaas.config": (
                f"{_MODULES}.oauthbearer.OAuthBearerLoginModule required "
                'unsecuredLoginStringClaim_sub="broker";'
            ),
        }
        for name in "secured", "misnamed":
            self.settings |= {
                f"listener.name.{name}.plain.sasl.jaas.config": (
                    f'{_MODULES}.plain.PlainLoginModule required username="{USER}" '
                    f'password="{PLAIN_PASSWORD}" user_{USER}="{PLAIN_PASSWORD}";'
                ),
                f"listener.name.{name}.scram-sha-512.sasl.jaas.config": (
                    f"{_MODULES}.scram.ScramLoginModule required;"
                ),
            }
        super().write_config(config, ports[:2], data)

    def _build_keystore_settings(self, prefix, host, authority=None):
        leaf = (authority or self.authority).issue_cert(host)
        return {
            f"{prefix}ssl.keystore.key": encode_pkcs8_key(leaf).decode(),
            f"{prefix}ssl.keystore.certificate.chain": leaf.cert_chain_pems[0].bytes().decode(),
        }

    def _create_admin_client(self):
        return AdminClient(
            {
                "bootstrap.servers": self.addresses["SECURED"],
                "security.protocol": "SASL_SSL",
                "ssl.ca.pem": self.authority.cert_pem.bytes().decode(),
                "sasl.mechanism": "PLAIN",
                "sasl.username": USER,
                "sasl.password": PLAIN_PASSWORD,
                "reconnect.backoff.max.ms": 200,
                "log_level": 0,
            }
        )

    def probe_readiness(self, address):
        try:
            return (
                None
                if self._create_admin_client().list_topics(timeout=2).brokers
                else "not registered"
            )
        except KafkaException as error:
            return str(error)


def create_legacy_authority():
    """Returns a CA with no keyUsage extension, as `openssl req -x509` creates by default."""
    authority = trustme.CA()
    original_cert = x509.load_pem_x509_certificate(authority.cert_pem.bytes())
    key = serialization.load_pem_private_key(authority.private_key_pem.bytes(), None)
    certificate = x509.CertificateBuilder(
        original_cert.issuer,
        original_cert.subject,
        key.public_key(),
        original_cert.serial_number,
        original_cert.not_valid_before_utc.replace(tzinfo=None),
        original_cert.not_valid_after_utc.replace(tzinfo=None),
        [extension for extension in original_cert.extensions if extension.oid != x509.KeyUsage.oid],
    ).sign(key, hashes.SHA256())
    pem = certificate.public_bytes(serialization.Encoding.PEM)
    return trustme.CA.from_pem(pem, authority.private_key_pem.bytes())


def create_keystore(leaf, password):
    """Returns the key pair as a PKCS #12 file."""
    key = serialization.load_pem_private_key(leaf.private_key_pem.bytes(), None)
    certificate = x509.load_pem_x509_certificate(leaf.cert_chain_pems[0].bytes())
    encryption = serialization.BestAvailableEncryption(password.encode())
    return pkcs12.serialize_key_and_certificates(b"client", key, certificate, None, encryption)


def create_revocation_list(authority, serial_numbers):
    key = serialization.load_pem_private_key(authority.private_key_pem.bytes(), None)
    issuer = x509.load_pem_x509_certificate(authority.cert_pem.bytes()).subject
    now, day = datetime.now(UTC), timedelta(days=1)
    builder = x509.CertificateRevocationListBuilder().issuer_name(issuer)
    builder = builder.last_update(now - day).next_update(now + day)
    for serial_number in serial_numbers:
        entry = x509.RevokedCertificateBuilder().serial_number(serial_number)
        builder = builder.add_revoked_certificate(entry.revocation_date(now - day).build())
    return builder.sign(key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)


def encode_pkcs8_key(leaf, password=None):
    """Returns the private key of `leaf` as PKCS #8, the only format that Java reads."""
    key = serialization.load_pem_private_key(leaf.private_key_pem.bytes(), None)
    return key.private_bytes(
        serialization.Encoding.PEM,
        serialization.PrivateFormat.PKCS8,
        serialization.BestAvailableEncryption(password.encode())
        if password
        else serialization.NoEncryption(),
    )
