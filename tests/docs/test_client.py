"""Runs the typed-decision and asyncio examples of docs/how-to/client.md."""

import subprocess
import sys

from tests.support.manual import extract_code_blocks, read_doc_page, split_doc_sections


def test_typed_amendment_raises_the_hold(ns, tmp_path):
    sections = split_doc_sections(read_doc_page("docs/how-to/client.md"))
    text = sections["Placing an order"] + sections["Typed decisions"]
    # The documented timeout is too short for a loaded machine.
    program = "\n".join(extract_code_blocks(text, "python")).replace("timeout=5", "timeout=90")
    environment = ns.environment | {"ORDERLANE_HOME": str(tmp_path)}

    with ns.run_worker_thread():
        subprocess.run([sys.executable, "-P", "-c", program], env=environment, check=True)

    assert ns.execute_sql("SELECT order_id, open_hold FROM orders") == [("o-17", 2550)]


def test_asyncio_example_submits_and_receives_its_outcome(ns, tmp_path):
    section = split_doc_sections(read_doc_page("docs/how-to/client.md"))["asyncio"]
    [program] = extract_code_blocks(section, "python")
    environment = ns.environment | {"ORDERLANE_HOME": str(tmp_path)}

    with ns.run_worker_thread():
        output = subprocess.check_output([sys.executable, "-P", "-c", program], env=environment)

    assert output == b"c-4 is on shift\n"
