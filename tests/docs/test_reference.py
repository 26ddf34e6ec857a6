"""Checks that the reference pages match the code."""

import json
import re
import tomllib

from sqlalchemy import Table

from orderlane.cli.main import app
from orderlane.projector.storage import tables
from orderlane.schemas.codecs.json_decision import parse_decision
from orderlane.schemas.codecs.records import encode_decision
from orderlane.schemas.lifecycle.parser import parse_lifecycle, read_shipped_lifecycle
from orderlane.schemas.outcome import Outcome
from orderlane.streams.kafka.topics import DEFAULT_TOPIC_CONFIG
from tests.support.manual import ROOT, extract_code_blocks, read_doc_page, split_doc_sections


def find_code_spans(text):
    return re.findall("`(.*?)`", text)


def parse_table_rows(text):
    return [line.split("|")[1:-1] for line in text.splitlines() if line.startswith("| `")]


def test_hex_example_is_the_avro_encoding_of_the_json_example():
    [text], [dump] = (
        extract_code_blocks(read_doc_page("docs/reference/wire.md"), language)
        for language in ("json", "hex")
    )
    value = bytes.fromhex("".join(line.split("  ")[0] for line in dump.splitlines()))
    assert encode_decision(parse_decision(json.loads(text))) == value


def test_edge_table_matches_the_food_lifecycle():
    text = split_doc_sections(read_doc_page("docs/reference/lifecycle.md"))["Edges"]
    states_before_pickup = find_code_spans(text.partition("|")[0])
    doc_entries = {
        (find_code_spans(edge)[0], source, find_code_spans(target)[0])
        for edge, sources, target, *_ in parse_table_rows(text)
        for source in (
            states_before_pickup if "Before" in sources else find_code_spans(sources) or [None]
        )
    }
    assert doc_entries == set(parse_lifecycle(read_shipped_lifecycle("food")).get_transitions())


def test_every_outcome_field_is_documented():
    text = read_doc_page("docs/reference/decisions.md").partition("Fields of an outcome")[2]
    doc_entries = [name for names, _ in parse_table_rows(text) for name in find_code_spans(names)]
    assert sorted(doc_entries) == sorted(Outcome.__struct_fields__)


def test_every_command_is_documented():
    doc_entries = {
        span.split()[0]
        for row in parse_table_rows(read_doc_page("docs/reference/commands.md"))
        for span in find_code_spans(row[0])
    }
    assert {
        command.callback.__name__.replace("_", "-") for command in app.registered_commands
    } <= doc_entries


def test_view_table_matches_the_database_columns(ns):
    stored_rows = ns.execute_sql(
        """SELECT table_name::text, array_agg(column_name::text ORDER BY ordinal_position)
        FROM information_schema.columns
        JOIN information_schema.views USING (table_schema, table_name)
        WHERE table_schema = %s AND column_name NOT IN ('tenant', 'lane') GROUP BY 1""",
        ns.name,
    )
    doc_entries = {
        find_code_spans(view)[0]: find_code_spans(columns)
        for view, columns in parse_table_rows(read_doc_page("docs/reference/sql.md"))
    }
    assert doc_entries == dict(stored_rows)


def test_table_diagram_has_every_table():
    [diagram] = extract_code_blocks(read_doc_page("docs/reference/architecture.md"), "mermaid")
    table_names = {value.name for value in vars(tables).values() if isinstance(value, Table)}

    assert set(re.findall(r"^    (\w+)(?: \{)?$", diagram, re.MULTILINE)) == table_names


def test_fault_table_matches_the_catalogue():
    catalogue = tomllib.loads((ROOT / "tests/faults/catalogue.toml").read_text())
    documented_rows = parse_table_rows(
        split_doc_sections(read_doc_page("docs/reference/faults.md"))["One fault at a time"]
    )
    assert [[cell.strip(" `") for cell in row] for row in documented_rows] == [
        [name, row["fault"].strip("`"), row["invariant"].strip("`")]
        for name, row in catalogue.items()
    ]


def test_wire_page_names_the_compression_codec_and_its_kafkajs_package():
    codec = DEFAULT_TOPIC_CONFIG["compression.type"]
    page = read_doc_page("docs/reference/wire.md")

    assert f"compressed with {codec}" in page
    assert f"kafkajs-{codec}" in page
