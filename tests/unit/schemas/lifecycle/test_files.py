"""Tests the encodings, formatting variants and size limits of lifecycle files."""

import tomllib

import pytest

from orderlane.schemas.errors import InputError
from orderlane.schemas.lifecycle import effects, parser
from orderlane.schemas.lifecycle.parser import read_lifecycle_file
from orderlane.schemas.lifecycle_check import check_lifecycle
from tests.support.lifecycles import LAUNDRY, apply_replacements, collect_lifecycle_errors

FILE_ENCODERS = {
    "with a byte order mark": lambda text: text.encode("utf-8-sig"),
    "by Windows": lambda text: text.replace("\n", "\r\n").encode(),
    "with no last line end": lambda text: text.rstrip().encode(),
    "indented": lambda text: text.replace("\n", " \n\t").encode(),
    "with single quotes": lambda text: text.replace('"', "'").encode(),
    "with comments in other scripts": lambda text: text.replace("\n", " # 洗濯\u2028é\n").encode(),
}


@pytest.fixture
def read_lifecycle(tmp_path):
    def read_lifecycle(content):
        (tmp_path / "own.toml").write_bytes(content)
        return read_lifecycle_file(tmp_path / "own.toml")

    return read_lifecycle


def build_chain_lifecycle(states, edges):
    """Returns a valid linear lifecycle. Edges beyond those that link the states are root edges."""
    lines = ['name = "chain"', f"states.s{states - 1}.terminal = true"]
    for index in range(states - 1):
        lines += [
            f'states.s{index}.cleanup = "E{index}"',
            f'edges.E{index} = {{from=["s{index}"], to="s{index + 1}"}}',
        ]
    return "\n".join(lines + [f'edges.E{index}.to = "s0"' for index in range(states - 1, edges)])


@pytest.mark.parametrize("encoding", FILE_ENCODERS)
def test_the_encoding_of_a_file_changes_neither_its_content_nor_its_line_numbers(
    read_lifecycle, encoding
):
    invalid_text = apply_replacements(LAUNDRY, ('"capture"', '"captur"'))

    assert check_lifecycle(read_lifecycle(FILE_ENCODERS[encoding](LAUNDRY))) == check_lifecycle(
        LAUNDRY
    )
    assert collect_lifecycle_errors(
        read_lifecycle(FILE_ENCODERS[encoding](invalid_text))
    ) == collect_lifecycle_errors(invalid_text)


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        (LAUNDRY.encode("utf-16"), "not UTF-8 text; save the file as UTF-8"),
        (f"# Wäsche\n{LAUNDRY}".encode("cp1252"), "not UTF-8 text"),
        (LAUNDRY.replace('"washing"', "“washing”").encode(), "invalid TOML.*line 15"),
        (f"{LAUNDRY}[edges.L-WASH]".encode(), "invalid TOML.*twice"),
        (b"a = " + b"[" * 5000, "invalid TOML"),
        (b"", "line 1: .*missing required field `name`"),
    ],
    ids=["UTF-16", "Latin", "curly quotes", "a table twice", "deep", "empty"],
)
def test_an_unreadable_file_is_rejected_with_its_cause(read_lifecycle, content, expected_message):
    with pytest.raises(InputError, match=expected_message):
        check_lifecycle(read_lifecycle(content))


def test_a_path_that_is_not_a_file_is_rejected_with_the_shipped_names(tmp_path):
    for source in tmp_path, tmp_path / "pickup":
        with pytest.raises(InputError, match=r"cannot read .*food, pickup"):
            read_lifecycle_file(source)


def test_a_file_may_have_64_kib(read_lifecycle):
    assert check_lifecycle(read_lifecycle(LAUNDRY.encode().ljust(65536))).name == "laundry"
    with pytest.raises(InputError, match="larger than 64 KiB"):
        read_lifecycle(LAUNDRY.encode().ljust(65537))


def test_a_lifecycle_may_have_100_states_and_200_edges():
    largest_lifecycle = check_lifecycle(build_chain_lifecycle(100, 200))

    assert (len(largest_lifecycle.states), len(largest_lifecycle.edges)) == (100, 200)
    for text in build_chain_lifecycle(101, 200), build_chain_lifecycle(100, 201):
        [problem] = collect_lifecycle_errors(text)
        assert problem.endswith("; the limits are 100 states and 200 edges")


@pytest.mark.parametrize(
    ("old_text", "maximum", "excess", "expected_message"),
    [
        ("laundry", "n" * 60, "n" * 61, "up to 60"),
        ("washing", "s" * 60, "s" * 61, "up to 60"),
        ("L-WASH", "E" * 60, "E" * 61, "up to 60"),
        ("86400", "31622400", "31622401", "1 to 31,622,400 seconds"),
        ("86400", "1", "0", "1 to 31,622,400 seconds"),
    ],
    ids=["name", "state", "edge", "longest timeout", "shortest timeout"],
)
def test_a_value_may_reach_but_not_exceed_its_limit(old_text, maximum, excess, expected_message):
    check_lifecycle(apply_replacements(LAUNDRY, (old_text, maximum)))

    [problem] = collect_lifecycle_errors(apply_replacements(LAUNDRY, (old_text, excess)))
    assert expected_message in problem


def limit_call_count(monkeypatch, owner, name, max_calls):
    """Fails after `max_calls` calls. Unlike elapsed time, the count is machine-independent."""
    original_function, calls = getattr(owner, name), iter(range(max_calls))

    def counting_wrapper(*arguments, **options):
        assert next(calls, None) is not None, f"{name} was called more than {max_calls} times"
        return original_function(*arguments, **options)

    monkeypatch.setattr(owner, name, counting_wrapper)


def test_finding_a_line_in_a_very_long_value_does_not_parse_the_file_per_line(monkeypatch):
    text = apply_replacements(LAUNDRY, ('["hold"]', "[" + "\n" * 60_000 + '"hodl"]'))
    limit_call_count(monkeypatch, tomllib, "loads", 10)

    assert collect_lifecycle_errors(text) == [
        "line 60011: effect 'hodl' is not defined; did you mean hold?"
    ]


def test_hints_are_computed_only_for_reported_problems(monkeypatch):
    text = apply_replacements(LAUNDRY, ('["hold"]', str([f"e{index}" for index in range(6000)])))
    limit_call_count(monkeypatch, parser, "get_close_matches", 10)

    assert len(collect_lifecycle_errors(text)) == 10


def test_the_effects_of_an_edge_are_computed_once_per_resource_state(monkeypatch):
    source_states = [f"s{index}" for index in range(99)]
    edges = [
        f'edges.X{index} = {{from={source_states}, to="s0", effects=["free_merchant"]}}'
        for index in "12"
    ]
    limit_call_count(monkeypatch, effects.ResourceState, "_replace", 10)

    check_lifecycle("\n".join([build_chain_lifecycle(100, 100), *edges]))
