"""The Quix Streams peer, with exactly-once state and outcomes and a PostgreSQL sink.

The sink is at-least-once: a crash between the PostgreSQL commit and the Kafka commit duplicates
the rows that have no primary key.
"""

import gc

import projection
import rules
from codec import Codec
from launcher import PeerConfig
from psycopg2.extensions import AsIs
from quixstreams import Application, State, message_context
from quixstreams.models import Serializer
from quixstreams.sinks import SinkBatch
from quixstreams.sinks.community.postgresql import PostgreSQLSink
from quixstreams.state.rocksdb import RocksDBOptions

# A longer checkpoint interval coalesces more state updates and row updates.
COMMIT_INTERVAL_SECONDS = 3.0
# Facts are upserted too, since redelivery after a crash would violate their primary key.
_UPSERT_KEYS = projection.UPSERT_KEYS | {"operation_facts": ("operation_id", "lane", "tenant")}
# `_NULL` replaces None, because the sink writes only the non-None columns of a batch's first row.
_NULL = AsIs("NULL")


class Row(dict):
    __slots__ = ("table",)

    def __init__(self, table: str, values: dict) -> None:
        super().__init__(values)
        self.table = table
        for column, value in values.items():
            if value is None:
                self[column] = _NULL


class Sink(PostgreSQLSink):
    """Writes all tables.

    A sink per table would require dataframe branches, and Quix pickles each value at a branch.
    """

    def __init__(self, config: PeerConfig) -> None:
        super().__init__(
            **config.connection_parameters,
            schema_name=config.namespace,
            schema_auto_update=False,
            include_metadata=False,
            table_name=lambda item: item.value.table,
            primary_key_columns=lambda item: _UPSERT_KEYS.get(item.value.table, ()),
            upsert_on_primary_key=True,
        )

    def write(self, batch: SinkBatch) -> None:
        offset = max(item.offset for item in batch)
        progress = Row("progress", projection.build_progress_row(batch.partition, offset))
        batch.append(value=progress, key=None, timestamp=0, headers=[], offset=offset)
        super().write(batch)


class OutcomeSerializer(Serializer):
    def __init__(self, codec: Codec) -> None:
        self._codec = codec

    def __call__(self, value: rules.DecisionResult, ctx: object) -> bytes:
        return self._codec.encode(value.outcome)


class LaneState:
    """Quix keeps state by the record's key, which is the lane."""

    def __init__(self, state: State, tenant: str) -> None:
        self._state, self._tenant = state, tenant

    def get(self, kind: str, name: str) -> dict | None:
        return self._state.get((self._tenant, kind, name))

    def put(self, kind: str, name: str, value: dict) -> None:
        self._state.set((self._tenant, kind, name), value)


def run_worker(config: PeerConfig, worker_index: int) -> None:
    app = _create_app(config, worker_index)
    serializer = OutcomeSerializer(Codec(config.schema_directory / "outcome.v1.avsc"))
    outcomes = app.topic(f"{config.namespace}.outcomes", value_serializer=serializer)
    (
        app.dataframe(app.topic(f"{config.namespace}.decisions", value_deserializer="bytes"))
        .apply(Codec(config.schema_directory / "decision.v1.avsc").decode)
        .filter(bool)
        .apply(_process_decision, stateful=True, metadata=True)
        .to_topic(outcomes)
        .apply(
            lambda result: [Row(*table_row) for table_row in projection.build_rows(result)],
            expand=True,
        )
        .sink(Sink(config))
    )
    # A checkpoint's rows have no reference cycles, so avoid repeated garbage collections.
    gc.set_threshold(500_000)
    app.run()


def _process_decision(
    decision: dict, key: bytes, timestamp_ms: int, headers: list, state: State
) -> rules.DecisionResult:
    source, store = message_context(), LaneState(state, decision["tenant"])
    return rules.process_decision(
        decision, store, source.partition, source.offset, timestamp_ms * 1000
    )


def _create_app(config: PeerConfig, worker_index: int) -> Application:
    name = f"{config.namespace}.peer"
    return Application(
        broker_address=config.kafka,
        consumer_group=name,
        auto_offset_reset="earliest",
        processing_guarantee="exactly-once",
        commit_interval=COMMIT_INTERVAL_SECONDS,
        consumer_poll_timeout=0.1,
        state_dir=config.state_directory / str(worker_index),
        rocksdb_options=RocksDBOptions(compression_type="none"),
        loglevel="WARNING",
        consumer_extra_config={
            # Static membership restores the partition assignment immediately after a crash.
            "group.instance.id": f"{name}-{worker_index}",
            # A worker detects a rebalance only at its next heartbeat.
            "heartbeat.interval.ms": 200,
            # With the default of 1 s, the fetch queue empties before the next fetch.
            "fetch.queue.backoff.ms": 50,
        },
        producer_extra_config={
            "transactional.id": f"{name}-{worker_index}",
            "acks": "all",
            "linger.ms": 100,
            "compression.type": "lz4",
        },
    )
