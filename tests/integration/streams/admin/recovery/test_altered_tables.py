"""`rebuild` names a column that a user has changed, before it reads the outcomes."""

import pytest

from orderlane import streams
from orderlane.schemas.errors import OrderlaneError
from orderlane.streams.admin import rebuild
from tests.support.decisions import build_decision


def test_an_added_column_is_a_one_line_error_until_it_is_dropped(ns):
    ns.send_and_process([build_decision("F-SUBMIT")])
    ns.execute_sql("ALTER TABLE order_rows ADD COLUMN note text")

    result = ns.run_command("rebuild")

    [line] = result.stderr.splitlines()
    assert result.returncode == 1
    assert f"table {ns.name}.order_rows has the unexpected column note text" in line
    assert (
        ns.execute_sql("SELECT 1 FROM pg_namespace WHERE nspname = %s", f"{ns.name}.rebuild") == []
    )
    ns.execute_sql("ALTER TABLE order_rows DROP COLUMN note")
    assert streams.rebuild(settings=ns.settings).passed


def test_a_renamed_column_is_reported_before_any_outcome_is_read(ns, monkeypatch):
    ns.execute_sql("ALTER TABLE fact_rows RENAME metadata TO notes")
    monkeypatch.setattr(
        rebuild, "run_in_parallel", lambda *_: pytest.fail("the outcomes were read")
    )

    with pytest.raises(
        OrderlaneError, match=r"unexpected column notes .* lacks the column metadata"
    ):
        streams.rebuild(settings=ns.settings)
