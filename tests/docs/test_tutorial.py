"""Runs every command of the tutorial in order."""

import os
import re
import subprocess
import sys
from contextlib import suppress
from urllib.error import URLError

from orderlane.compose.ports import choose_ports
from tests.support.deployment import wait_until
from tests.support.manual import extract_code_blocks, fetch_url, read_doc_page, run_console


def test_tutorial_settles_the_order_with_the_documented_ledger(empty_ns, tmp_path):
    environment = os.environ | {
        "ORDERLANE_HOME": str(empty_ns.servers.home),
        "ORDERLANE_NAMESPACE": empty_ns.name,
    }
    [port] = choose_ports(tmp_path / "port", 1)
    text = read_doc_page("docs/tutorial.md").replace("8642", str(port))
    (start_commands, verify_commands), [query] = (
        extract_code_blocks(text, "console"),
        extract_code_blocks(text, "sql"),
    )

    run_console(start_commands, empty_ns, environment)
    session = "\n".join(extract_code_blocks(text, "python"))
    subprocess.run([sys.executable, "-P", "-c", session], env=environment, check=True)
    run_console(verify_commands, empty_ns, environment)

    documented_rows = re.findall(r"^\| (\w+) \| ?(\S*) \| (-?\d+) \|$", text, re.MULTILINE)
    assert empty_ns.execute_sql(query.replace("orderlane.", f"{empty_ns.name}.")) == [
        (account, party or None, int(amount)) for account, party, amount in documented_rows
    ]

    def fetch_timeline():
        with suppress(URLError):
            return fetch_url(re.search("<(http.*?)>", text)[1])

    assert "pizza-1/CANCEL-BY-CUSTOMER" in wait_until(fetch_timeline)
