"""Tests `orderlane lifecycle` and the docs pages that it generates or checks."""

import json
import re
import tomllib

import pytest
from typer.testing import CliRunner

from orderlane.cli.main import lifecycle
from orderlane.schemas.errors import InputError
from tests.support.command_line import assert_command_fails, run_cli_commands
from tests.support.lifecycles import (
    DELIVERY,
    FOOD,
    HIRE,
    LAUNDRY,
    PICKUP,
    LifecycleGraph,
    apply_replacements,
    install_lifecycle_text,
)
from tests.support.manual import extract_code_blocks, read_doc_page, split_doc_sections


def run_lifecycle_command(*arguments, env=None):
    result = CliRunner().invoke(lifecycle, arguments, env=env, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.fixture
def write_lifecycle(tmp_path):
    def write_file(text):
        (tmp_path / "own.toml").write_text(text, encoding="utf-8")
        return str(tmp_path / "own.toml")

    return write_file


def test_check_prints_the_counts_of_a_valid_file(write_lifecycle):
    assert (
        run_lifecycle_command("check", "food")
        == "food is valid: 25 states, 27 edges, 59 transitions\n"
    )
    assert json.loads(run_lifecycle_command("check", write_lifecycle(LAUNDRY), "--json")) == {
        "name": "laundry",
        "states": 4,
        "edges": 4,
        "transitions": 5,
    }


def test_show_prints_the_toml_source(write_lifecycle):
    assert run_lifecycle_command("show") == FOOD
    assert run_lifecycle_command("show", "pickup") == PICKUP
    assert run_lifecycle_command("show", write_lifecycle(LAUNDRY)) == LAUNDRY


def test_show_json_has_every_field_in_deterministic_order():
    actual, expected = (
        json.loads(run_lifecycle_command("show", "food", "--json")),
        tomllib.loads(FOOD),
    )

    assert (actual["name"], actual["deadline"]) == ("food", "F-DEADLINE")
    for edge in expected["edges"].values():
        for key in "from", "actors_from":
            edge[key] = sorted(edge.get(key, []))
    for kind in "states", "edges":
        assert list(actual[kind]) == list(expected[kind])
        assert all(
            actual[kind][name].items() >= fields.items() for name, fields in expected[kind].items()
        )


@pytest.mark.parametrize(
    "text", [DELIVERY, FOOD, PICKUP, LAUNDRY, HIRE], ids=lambda text: LifecycleGraph(text).name
)
def test_a_diagram_has_every_transition_and_no_other(write_lifecycle, text):
    diagram = run_lifecycle_command("diagram", write_lifecycle(text))

    states_by_node = {"[*]": [None]} | {
        node: label.removeprefix("any of<br>").split("<br>")
        for label, node in re.findall(r'state "(.*)" as (\w+)', diagram)
    }
    assert LifecycleGraph(text).transitions == {
        (source, edge): source if start == target else states_by_node[target][0]
        for start, target, edges in re.findall(r"(\S+) --> (\w+): (.*)", diagram)
        for source in states_by_node[start]
        for edge in re.findall("[A-Z][A-Z-]+", edges)
    }


def test_a_diagram_shows_conditions_and_timers_and_escapes_a_guard(write_lifecycle):
    guard = """when = '''goods >= 1 &&\nlane != "direction LR; %% <b>#"'''"""
    text = apply_replacements(DELIVERY, ("[edges.HAND-OVER]", f"[edges.HAND-OVER]\n{guard}"))

    diagram = run_lifecycle_command("diagram", write_lifecycle(text))

    for label in (
        "LAPSE-OFFER (stays, if delivery proposed, after 1 min proposed)",
        "s5 --> s5: START-COOKING (stays)<br>MARK-READY (stays)",
        "EXPIRE-ORDER (after 5 min)",
        "HAND-OVER (when goods #62;= 1 #38;#38; lane != "
        "#34;direction#32;LR#59; #37;#37; #60;b#62;#35;#34;)",
    ):
        assert label in diagram


def test_diagram_accepts_a_failed_check_but_rejects_invalid_names(write_lifecycle):
    assert "L-RETURN" in run_lifecycle_command(
        "diagram", write_lifecycle(apply_replacements(LAUNDRY, (', "settle"', "")))
    )
    with pytest.raises(InputError, match=r"state name .* must be"):
        run_lifecycle_command(
            "diagram",
            write_lifecycle(apply_replacements(LAUNDRY, ("[states]", "[states]\n'a\"b' = {}"))),
        )


def test_the_food_page_has_the_diagram_and_the_timeouts_of_the_file():
    text = read_doc_page("docs/reference/lifecycle.md")
    rows = re.findall(
        r"\| (\d+) minutes \| `(.*)` \| `(.*)` \|", split_doc_sections(text)["Timeouts"]
    )

    assert extract_code_blocks(text, "mermaid") == [run_lifecycle_command("diagram")]
    assert {
        state: {"edge": edge, "seconds": int(minutes) * 60} for minutes, state, edge in rows
    } == {
        name: state["timeout"]
        for name, state in LifecycleGraph(FOOD).states.items()
        if "timeout" in state
    }


def test_in_force_reads_the_installed_lifecycle(ns, write_lifecycle, tmp_path):
    assert run_lifecycle_command("show", "food", "--in-force", env=ns.environment) == FOOD
    with pytest.raises(InputError, match="lifecycle 'pickup' is not installed; installed: food"):
        run_lifecycle_command("show", "pickup", "--in-force", env=ns.environment)
    renamed_text = apply_replacements(LAUNDRY, ("washing", "soaking"))

    install_lifecycle_text(ns, LAUNDRY, tmp_path)
    install_lifecycle_text(ns, renamed_text, tmp_path)

    for command, *options in ["show"], ["show", "--json"], ["diagram"]:
        in_force = run_lifecycle_command(
            command, "laundry", "--in-force", *options, env=ns.environment
        )
        assert in_force == run_lifecycle_command(command, write_lifecycle(renamed_text), *options)


def test_check_and_init_reject_an_invalid_file_without_side_effects(empty_ns, write_lifecycle):
    path = write_lifecycle(apply_replacements(LAUNDRY, (', "settle"', "")))

    for result in run_cli_commands(
        empty_ns, [("lifecycle", "check", path), ("init", "--lifecycle", path)]
    ):
        assert_command_fails(
            result, 2, "orderlane: line 18: edge L-RETURN from state washing", "add effect settle"
        )
    assert list(empty_ns.cluster.get_topics()) == [None, None]
