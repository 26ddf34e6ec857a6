"""Equivalent implementations on other frameworks, timed on the same workload.

Every peer but Restate and `kafka-streams-one-row` writes the tables of `tables.sql`. The JVM peers
share `java/`, and the Python peers are in `python_apps/`. `benchmarks.http` starts the HTTP peers,
DBOS and Restate.
"""

from .jvm import Flink, JavaConsumer, KafkaStreams, OneRowKafkaStreams
from .peer import Peer
from .python import PythonApp

PEERS: dict[str, Peer] = {
    "kafka-streams": KafkaStreams(),
    "kafka-streams-one-row": OneRowKafkaStreams(),
    "flink": Flink(),
    "java-jdbc": JavaConsumer(uses_copy=False),
    "java-copy": JavaConsumer(uses_copy=True),
    "quix-streams": PythonApp("quix_app", max_orders=15_000),
}
