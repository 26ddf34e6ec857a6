"""Tests that `Status` and `Reason` match the source, and that mypy enforces them for users."""

import ast
import importlib
import io
import os
import re
import subprocess
import sys
from typing import get_args

import fastavro
import pytest

from orderlane.schemas.codecs.framing import build_avro_header
from orderlane.schemas.outcome import CONTROL, OUTCOME_SCHEMAS, STATUSES, decode_outcome
from orderlane.streams import Reason, Status
from tests.support.manual import ROOT

PACKAGES = "schemas", "projector", "streams"
REASON_ARGUMENT_INDEXES = {
    "make_rejection": 0,
    "RuleResult": 1,
    "Undecodable": 0,
    "create_dead_letter": 1,
    "DeadLetter": 2,
}
INTERPOLATED_REASONS = {
    "f'wrong_{party}'": {"wrong_merchant", "wrong_courier", "wrong_customer"},
    "f'{kind}_full'": {"merchant_full", "courier_full"},
    "f'{state}_value'": {"null_value", "empty_value"},
}
FORWARDED_REASON_PATTERN = re.compile(r"(\w+\.)*reason( or '')?")
USER_PROGRAM = """
from orderlane.streams import Outcome, Reason, Status, subscribe, subscribe_async, tail

def handle(outcome: Outcome) -> None:
    status: Status = outcome.status
    reason: Reason | None = outcome.reason
    print(outcome.status == "applied", outcome.reason == "guard_failed", outcome.status.upper())
    print(outcome.status == "aplied")  # error
    print(outcome.reason == "guard_faild")  # error

subscribe("g", handle, statuses=["applied", "rejected"])
subscribe("g", handle, statuses=["applied", "rejectd"])  # error
subscribe_async("g", statuses=["rejectd"])  # error
tail(statuses=("stael",))  # error
"""


def find_reasons(path):
    """Yields each reason that the module at `path` passes to a constructor of results."""
    for node in ast.walk(ast.parse(path.read_text())):
        name = ast.unparse(node.func).rpartition(".")[2] if isinstance(node, ast.Call) else None
        if name not in REASON_ARGUMENT_INDEXES:
            continue
        keywords = {keyword.arg: keyword.value for keyword in node.keywords}
        expression = ast.unparse(keywords.get("reason") or node.args[REASON_ARGUMENT_INDEXES[name]])
        if expression in INTERPOLATED_REASONS:
            yield from INTERPOLATED_REASONS[expression]
        elif not FORWARDED_REASON_PATTERN.fullmatch(expression):
            module_name = ".".join(path.relative_to(ROOT).with_suffix("").parts)
            yield eval(expression, vars(importlib.import_module(f"orderlane.{module_name}")))


def test_reason_type_lists_exactly_the_reasons_in_the_source():
    paths = [path for package in PACKAGES for path in (ROOT / package).rglob("*.py")]
    reasons = {reason for path in paths for reason in find_reasons(path)}
    # `verify` builds a placeholder dead letter with an empty reason, which is never published.
    assert reasons - {None, ""} == set(get_args(Reason))


def test_status_type_lists_every_status():
    assert set(get_args(Status)) == {*STATUSES, CONTROL}


@pytest.mark.parametrize("schema", OUTCOME_SCHEMAS, ids=["v1", "v2"])
def test_unknown_reason_is_decoded_as_a_plain_string(schema):
    record = {"status": "rejected", "reason": "from_a_later_release", "detail": "", "at": 0}
    record |= {"partition": 0, "offset": 0, "sequence": 1, "duplicate": False, "historical": False}
    buffer = io.BytesIO()
    fastavro.schemaless_writer(buffer, schema, record | {"metadata": {}})

    outcome = decode_outcome(build_avro_header(schema) + buffer.getvalue())

    assert (outcome.status, outcome.reason) == ("rejected", "from_a_later_release")
    assert type(outcome.status) is type(outcome.reason) is str


def test_strict_mypy_flags_mistyped_statuses_and_reasons(tmp_path):
    (package_directory := tmp_path / "packages" / "orderlane").mkdir(parents=True)
    for package in PACKAGES:
        (package_directory / package).symlink_to(ROOT / package)
    (tmp_path / "program.py").write_text(USER_PROGRAM)
    options = "--strict", "--follow-imports=silent", "--no-site-packages"

    result = subprocess.run(
        [sys.executable, "-m", "mypy", *options, "program.py"],
        cwd=tmp_path,
        env=os.environ | {"MYPYPATH": str(package_directory.parent)},
        capture_output=True,
        text=True,
    )

    lines = enumerate(USER_PROGRAM.splitlines(), 1)
    expected_line_numbers = [str(number) for number, line in lines if line.endswith("# error")]
    line_numbers = re.findall(r"program.py:(\d+): error", result.stdout)
    assert line_numbers == expected_line_numbers, result.stdout + result.stderr
