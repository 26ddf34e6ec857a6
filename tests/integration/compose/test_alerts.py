"""Checks the alert rules and the page that documents the alerts and metrics."""

import re

import pytest

from orderlane.streams.runtime.metrics import METRICS
from tests.support.manual import ROOT, read_doc_page, split_doc_sections
from tests.support.promtool import run_promtool

pytestmark = pytest.mark.single_server

RULES_PATH, CASES_PATH = "compose/alerts.yaml", "tests/integration/compose/alert_cases.yaml"
ALERTS = dict(re.findall(r"- alert: (\w+)\n(.*?)(?=\n\n|\Z)", read_doc_page(RULES_PATH), re.DOTALL))


def read_table_rows(heading):
    lines = split_doc_sections(read_doc_page("docs/reference/monitoring.md"))[heading].splitlines()
    return [[cell.strip() for cell in row.split("|")[1:-1]] for row in lines if row[:3] == "| `"]


def test_rules_pass_promtool_lint():
    run_promtool("check", "rules", "--lint-fatal", ROOT / RULES_PATH)


def test_each_alert_fires_only_for_its_condition():
    run_promtool("test", "rules", ROOT / CASES_PATH)
    assert set(re.findall(r'alertname="(\w+)"', read_doc_page(CASES_PATH))) == set(ALERTS)


def test_rules_and_cases_reference_only_existing_metrics_and_labels():
    references = re.findall(
        r"\borderlane_(\w+?)(?:_count)?\b(\{.*?\})?",
        read_doc_page(RULES_PATH) + read_doc_page(CASES_PATH),
    )
    assert references
    for name, selector in references:
        assert set(re.findall(r"(\w+)=", selector)) <= {"ns", "instance", *METRICS[name][0]}


def test_each_alert_has_a_fix_annotation_and_a_valid_runbook_link():
    for name, rule in ALERTS.items():
        assert "cure: " in rule, name
        path, _, anchor = re.search(r"runbook: (.*)", rule)[1].partition("#")
        assert anchor in [
            "",
            *(title.lower().replace(" ", "-") for title in split_doc_sections(read_doc_page(path))),
        ]


def test_documented_alerts_match_the_rules():
    assert [row[0].strip("`") for row in read_table_rows("Alerts")] == list(ALERTS)


def test_documented_metrics_match_the_exported_metrics():
    documented_metrics = {
        name.strip("`"): (tuple(re.findall(r"`(\w+)`", labels)), description)
        for name, _, labels, description in read_table_rows("Metrics")
    }
    assert documented_metrics == {f"orderlane_{name}": entry for name, entry in METRICS.items()}
