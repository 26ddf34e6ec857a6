"""The settings of every transaction. All are transaction-local, so that a pooler can be used."""

from collections.abc import Mapping

from sqlalchemy import text

from ...schemas.postgres.url import FORCE_SYNCHRONOUS_COMMIT

# Each value is an SQL literal, or a key of `build_setting_parameters` after a colon.
_SETTINGS = {
    "lock_timeout": "'5s'",
    # A role's timeouts are replaced, because they would abort long transactions.
    "statement_timeout": ":statement_timeout",
    "idle_in_transaction_session_timeout": "'0'",
    "work_mem": "'32MB'",
    "jit": "'off'",
    "timezone": "'UTC'",
    # psycopg parses no other styles.
    "datestyle": "'ISO'",
    "intervalstyle": "'postgres'",
    # The planner estimates 100 rows for any key list, and would scan a small table for each batch.
    **dict.fromkeys(("enable_seqscan", "enable_hashjoin", "enable_mergejoin"), ":allow_scans"),
}
_TRANSACTION_TIMEOUT_VERSION = 170_000

CONFIGURE_TRANSACTION = text(f"""
    SELECT to_regnamespace(quote_ident(:first_shard_schema)) IS NOT NULL,
        current_setting('synchronous_commit'),
        set_config('search_path', concat_ws(
            ', ', to_regnamespace(quote_ident(:shard_schema)), quote_ident(:schema)
        ), true),
        {", ".join(f"set_config('{name}', {value}, true)" for name, value in _SETTINGS.items())},
        CASE WHEN current_setting('transaction_timeout', true) <> '0'
            THEN set_config('transaction_timeout', '0', true) END,
        {FORCE_SYNCHRONOUS_COMMIT}
""")
"""Its first two columns are whether the namespace is distributed, and `synchronous_commit`."""


def build_setting_parameters(by_key: bool, timeout_seconds: float) -> dict[str, str]:
    return {
        "allow_scans": "off" if by_key else "on",
        "statement_timeout": f"{timeout_seconds * 1000:.0f}",
    }


def build_node_settings(
    parameters: Mapping[str, str], synchronous_commit: str, server_version: int
) -> bytes:
    """Returns the settings as SET LOCAL statements, the only form that Citus sends to other nodes.

    A transaction on the shard's own node needs them too, since the shard can move at any time.
    """
    # One connection to each node gives a REPEATABLE READ transaction one snapshot of each shard.
    settings = _SETTINGS | {"citus.max_adaptive_executor_pool_size": "'1'"}
    if server_version >= _TRANSACTION_TIMEOUT_VERSION:
        settings["transaction_timeout"] = "'0'"
    # Citus sends the whole string once for each statement that follows this setting.
    settings["citus.propagate_set_commands"] = "'local'"
    level = "on" if synchronous_commit == "off" else synchronous_commit
    settings["synchronous_commit"] = f"'{level}'"
    literals = {f":{name}": f"'{value}'" for name, value in parameters.items()}
    statements = (f"SET LOCAL {key} = {literals.get(sql, sql)}" for key, sql in settings.items())
    return "; ".join(statements).encode()
