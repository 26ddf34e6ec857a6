"""Defines the outbox's SQL and lease expiry. A batch of rows is passed as one JSON value.

SQLite's driver releases the GIL for every row, and reacquiring the GIL from a busy thread is slow.
"""

import time

from sqlalchemy import Dialect, TextClause, text

from ....schemas.postgres.url import FORCE_SYNCHRONOUS_COMMIT
from .tables import DELETION_PENDING, REJECTION_PENDING, Tables

LEASE_SECONDS = 5
STALE_LEASE_SECONDS = 5
"""A new client immediately acquires a SQLite lease that expired more than this many seconds ago."""
NOTIFICATION_TTL_SECONDS = 24 * 60 * 60
MAX_LOOK_AHEAD = 50_000
"""While a lane is retrying, other lanes can advance this many sequences past the oldest row."""
MONOTONIC_EPOCH = 2.0**40
"""An offset added to monotonic times in SQLite, so that they sort after every wall-clock time."""

_DIALECT_FRAGMENTS = {
    "sqlite": {
        "now": "((julianday('now') - 2440587.5) * 86400)",
        # SQLite's clock is the local wall clock. All users of a file share a monotonic clock.
        "notification_now": f"({MONOTONIC_EPOCH} + :monotonic)",
        "min_notification_expiry": str(MONOTONIC_EPOCH),
        "expired_on_server": "false",
        "for_update": "",
        "new_rows": "SELECT json_extract(value, '$[0]'), json_extract(value, '$[1]'),"
        " json_extract(value, '$[2]'), json_extract(value, '$[3]'), :submitter, :now"
        " FROM json_each(:rows)",
        "keys": "json_each(:keys)",
        **{f"key_{index}": f"json_extract(value, '$[{index}]')" for index in range(3)},
        "lanes": "(SELECT value FROM json_each(:lanes))",
        "aggregate_rows": "json_group_array(json_array("
        "sequence, submitter, ticket, phase, lane, value))",
        "force_durability": "NULL",
    },
    "postgresql": {
        "now": "extract(epoch FROM clock_timestamp())",
        "notification_now": "extract(epoch FROM clock_timestamp())",
        "min_notification_expiry": "0",
        "expired_on_server": "expires < extract(epoch FROM clock_timestamp())",
        "for_update": "FOR UPDATE",
        "new_rows": "SELECT CAST(item ->> 0 AS bigint), item ->> 1, CAST(item ->> 2 AS bigint),"
        " item ->> 3, CAST(:submitter AS bigint),"
        " CAST(extract(epoch FROM statement_timestamp()) * 1000000 AS bigint)"
        " FROM jsonb_array_elements(CAST(CAST(:rows AS text) AS jsonb)) AS item",
        "keys": "jsonb_array_elements(CAST(CAST(:keys AS text) AS jsonb)) AS item",
        **{f"key_{index}": f"CAST(item ->> {index} AS bigint)" for index in range(3)},
        "lanes": "(SELECT json_array_elements_text(CAST(:lanes AS json)))",
        "aggregate_rows": "CAST(json_agg(json_build_array("
        "sequence, submitter, ticket, phase, lane, value)) AS text)",
        "force_durability": FORCE_SYNCHRONOUS_COMMIT,
    },
}


class Statements:
    def __init__(self, tables: Tables, dialect: Dialect) -> None:
        quote_table = dialect.identifier_preparer.format_table
        table_keys = "decisions", "rejected", "notifications", "leader"
        table_names = {key: quote_table(getattr(tables, key)) for key in table_keys}

        def build_sql(template: str) -> TextClause:
            return text(template.format(**_DIALECT_FRAGMENTS[dialect.name], **table_names))

        has_key = "(sequence, submitter, ticket) IN (SELECT {key_0}, {key_1}, {key_2} FROM {keys})"
        keyed_rows = f"{{decisions}} WHERE {has_key}"
        # The keys are pairs of a sequence and its stored_at, which is null to match any row.
        is_selected = """sequence IN (SELECT {key_0} FROM {keys})
            AND (sequence IN (SELECT {key_0} FROM {keys} WHERE {key_1} IS NULL)
                OR (sequence, stored_at) IN (SELECT {key_0}, {key_1} FROM {keys}))"""
        backlog = """{decisions} WHERE sequence <= :last_sequence
            AND EXISTS (SELECT 1 FROM {keys} WHERE submitter = {key_0} AND ticket <= {key_1})"""
        is_stale = f"expires < {{now}} - {STALE_LEASE_SECONDS}"
        lease_state = f"submitter, expires, {{expired_on_server}}, {is_stale} FROM {{leader}}"
        head = """(
            SELECT * FROM {decisions}
            WHERE sequence < CASE WHEN :look_ahead = 0 THEN 9223372036854775807
                    ELSE (SELECT min(sequence) FROM {decisions}) + :look_ahead END
                AND (phase IS NOT NULL OR lane NOT IN {lanes})
            ORDER BY sequence LIMIT :limit
        ) AS head"""
        columns = "ticket, lane, size, value, submitter, stored_at"
        insert = f"INSERT INTO {{decisions}} ({columns}) {{new_rows}}"
        # An asynchronous commit exposes rows early: they could be sent, then lost in a crash.
        # The condition is always true. It evaluates `force_durability` once without returning rows.
        self.insert_rows = build_sql(
            f"{insert} WHERE coalesce((SELECT {{force_durability}}), 'on') = 'on'"
        )
        self.insert_if_identity_matches = build_sql(f"""
            {insert} WHERE (SELECT identity FROM {{leader}}) = :identity
            RETURNING sequence, {{force_durability}}
        """)
        self.select_submission = build_sql("""
            SELECT sequence FROM {decisions}
            WHERE submitter = :submitter AND ticket = :submission_id AND sequence >= :min_sequence
            ORDER BY sequence DESC LIMIT 1
        """)
        self.select_status = build_sql(f"SELECT (SELECT max(size) FROM {head}), {lease_state}")
        self.select_batch = build_sql(f"SELECT {{aggregate_rows}} FROM {head}")
        self.select_keys = build_sql(f"SELECT sequence, submitter, ticket, phase FROM {keyed_rows}")
        self.select_any_row = build_sql("SELECT 1 FROM {decisions} LIMIT 1")
        self.select_backlog = build_sql(
            "SELECT submitter, max(ticket), max(sequence) FROM {decisions} GROUP BY submitter"
        )
        self.select_backlog_head = build_sql(
            f"SELECT sequence, submitter, ticket FROM {backlog} ORDER BY sequence LIMIT 1"
        )
        self.count_backlog = build_sql(f"SELECT count(*) FROM {backlog}")

        # Clients of release 0.1 compare `expires` with their clocks. The jitter makes each
        # renewal visible even if the clock does not advance.
        lease_expiry = f"{{now}} + {LEASE_SECONDS} + :jitter"
        lease = f"UPDATE {{leader}} SET submitter = :submitter, expires = {lease_expiry}"
        self.acquire_lease = build_sql(f"{lease} WHERE submitter IS NULL OR submitter = :submitter")
        self.lock_lease = build_sql(f"SELECT {lease_state} {{for_update}}")
        self.take_over_lease = build_sql(lease)
        self.renew_lease = build_sql(f"{lease} WHERE submitter = :submitter")
        self.release_lease = build_sql("""
            UPDATE {leader} SET submitter = NULL, expires = 0, trouble = :last_error
            WHERE submitter = :submitter
        """)

        self.mark_rows = build_sql(
            f"UPDATE {{decisions}} SET phase = :phase, error = :error WHERE {has_key}"
        )
        self.delete_rejected = build_sql(f"""
            DELETE FROM {keyed_rows} AND phase = '{REJECTION_PENDING}'
            RETURNING sequence, stored_at, error, lane, value
        """)
        # If an earlier rejected row has the same sequence, the new row gets an unused sequence.
        self.insert_rejected = build_sql("""
            INSERT INTO {rejected} (sequence, stored_at, error, lane, value)
            SELECT CASE WHEN EXISTS (SELECT 1 FROM {rejected} WHERE sequence = :sequence)
                    THEN (SELECT max(sequence) + 1 FROM {rejected}) ELSE :sequence END,
                :stored_at, :error, :lane, :value
        """)
        self.delete_sent = build_sql(f"DELETE FROM {keyed_rows} AND phase = '{DELETION_PENDING}'")
        self.delete_pending = build_sql(f"""
            DELETE FROM {{decisions}} WHERE {is_selected} AND phase IS NULL
            RETURNING submitter, ticket
        """)
        self.discard_rejected = build_sql(f"DELETE FROM {{rejected}} WHERE {is_selected}")

        notification_expiry = f"{{notification_now}} + {NOTIFICATION_TTL_SECONDS}"
        self.insert_notification = build_sql(f"""
            INSERT INTO {{notifications}} (submitter, expires, removed, content)
            VALUES (:recipient, {notification_expiry}, :removed, :content)
        """)
        # An out-of-range `expires` was computed from the clock of release 0.1, or from the
        # monotonic clock before a reboot.
        self.reset_notification_expiry = build_sql(f"""
            UPDATE {{notifications}} SET expires = {notification_expiry}
            WHERE expires NOT BETWEEN {{min_notification_expiry}} AND {notification_expiry}
        """)
        self.confirm_notifications = build_sql(
            "UPDATE {notifications} SET removed = true WHERE NOT removed"
        )
        self.expire_notifications = build_sql(
            "DELETE FROM {notifications} WHERE expires < {notification_now}"
        )
        own_notifications = "FROM {notifications} WHERE submitter = :submitter AND removed"
        self.select_any_notification = build_sql(f"SELECT 1 {own_notifications} LIMIT 1")
        self.take_notifications = build_sql(f"DELETE {own_notifications} RETURNING content")


class LeaseObserver:
    """Treats a lease as expired after `LEASE_SECONDS` of monotonic time without a renewal.

    Each renewal changes `expires`, which is compared with its own previous value.

    A short-lived client cannot wait for `LEASE_SECONDS`, so a lease that is already stale by the
    wall clock at the first observation is available until `holder` or `expires` changes. A wrong
    clock can therefore cause one early takeover per client. The takeover is safe, because
    `Storage.mark_rows` fences the previous leader.
    """

    def __init__(self, submitter: int) -> None:
        self._submitter = submitter
        self._last_observation: tuple[int | None, float] | None = None
        self._changed_at = 0.0
        self._was_initially_stale = False

    def is_available(
        self, holder: int | None, expires: float, is_expired_on_server: bool, is_stale: bool
    ) -> bool:
        now = time.monotonic()
        if (holder, expires) != self._last_observation:
            self._was_initially_stale = self._last_observation is None and bool(is_stale)
            self._last_observation, self._changed_at = (holder, expires), now
        is_expired = bool(is_expired_on_server) or now - self._changed_at > LEASE_SECONDS
        return holder in (None, self._submitter) or is_expired or self._was_initially_stale
