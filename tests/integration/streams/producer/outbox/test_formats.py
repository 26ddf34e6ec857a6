"""An outbox in a format from before release 0.1 is rejected without losing rows."""

import pytest

from orderlane.schemas.errors import OrderlaneError
from orderlane.streams import Client, Outbox
from tests.support.outbox.helpers import build_unique_orders, store_without_sending
from tests.support.outbox.sql import execute_sql, on_both_databases

pytestmark = pytest.mark.single_server


@on_both_databases
def test_format_1_is_rejected_and_left_unchanged(settings, lane):
    store_without_sending(settings, build_unique_orders(2, lane))
    execute_sql(
        settings,
        "ALTER TABLE {leader} DROP COLUMN servers",
        "ALTER TABLE {leader} DROP COLUMN cluster",
        "UPDATE {leader} SET format = 1",
    )

    for open_outbox in Client, Outbox:
        with pytest.raises(OrderlaneError, match=r"has format 1, expected 2; .* release 0\.1"):
            open_outbox(settings)

    assert execute_sql(settings, "SELECT format FROM {leader}") == [(1,)]
    assert execute_sql(settings, "SELECT count(*) FROM {decisions}") == [(2,)]
