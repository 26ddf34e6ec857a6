"""TEST_POSTGRES and TEST_KAFKA choose other releases of the servers that the tests start."""

import os

from orderlane.compose import kafka, postgres

_BROKER, _, _SHIPPED_KAFKA = kafka.KAFKA[0].rpartition(":")

POSTGRES = os.environ.get("TEST_POSTGRES") or postgres.POSTGRES_SPEC.partition("=")[2]
KAFKA = os.environ.get("TEST_KAFKA") or _SHIPPED_KAFKA


def choose_packages():
    postgres.POSTGRES_SPEC = f"postgresql={POSTGRES}"
    kafka.KAFKA = (f"{_BROKER}:{KAFKA}", *kafka.KAFKA[1:])
