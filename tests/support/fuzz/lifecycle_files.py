"""Fuzzes lifecycle files and configuration records, with `tomllib` as the reference."""

import tomllib
from contextlib import suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from orderlane.projector.rules.errors import RuleExecutionError
from orderlane.schemas.errors import InputError
from orderlane.schemas.lifecycle.diagram import render_state_diagram
from orderlane.schemas.lifecycle.parser import parse_lifecycle, read_lifecycle_file
from orderlane.schemas.lifecycle_check import check_lifecycle
from orderlane.schemas.messages.entries import Control
from tests.support import reference_avro
from tests.support.decisions import set_courier
from tests.support.fuzz.lifecycle_edits import edit_lifecycle
from tests.support.fuzz.mutation import (
    choose_edge_case_value,
    mutate_bytes,
    mutate_tree,
    serialize_tree,
)
from tests.support.fuzz.record_checks import (
    check_decoded_entry,
    check_entry_outcome,
    decode_fuzz_record,
)
from tests.support.fuzz.records import Record
from tests.support.lifecycles import (
    DELIVERY,
    FOOD,
    HIRE,
    LAUNDRY,
    PICKUP,
    LifecycleGraph,
    create_rules_with_lifecycles,
)
from tests.support.rules import Rules

_KEYS = ("terminal", "allocate", "cleanup", "timeout", "from", "to", "effects", "overtakes")
_KEYS += ("deadline", "seconds", "edge", "name", "extra", "X-EXTRA", "", "a.b", "\0", "`")
_KEYS += ("stay_in", "delivery", "when", "message", "actors", "actors_from", "actor_attributes")
_KEYS += ("description", "ready", "overdue_seconds", "delivery_timeouts", "proposed")
_EFFECTS = ("hold", "capture", "settle", "release_hold", "free_merchant", "schedule", "activate")


def build_mutated_lifecycle(random):
    text = random.choice((LAUNDRY, LAUNDRY, HIRE, HIRE, PICKUP, FOOD, DELIVERY))
    if random.random() < 0.02:
        return _build_pathological_toml(text, random).encode()
    if random.random() < 0.35:
        return mutate_bytes(text.encode(), random)
    document = tomllib.loads(text)
    if random.random() < 0.3:
        return serialize_document(edit_lifecycle(document, random)).encode()
    known_values = (*document["states"], *document["edges"], *_EFFECTS, True, False, 60)

    def generate_value(random):
        return (
            random.choice(known_values) if random.random() < 0.7 else choose_edge_case_value(random)
        )

    tree = mutate_tree(document, random, _KEYS, generate_value)
    return serialize_document(tree).encode(errors="surrogatepass")


def serialize_document(document):
    return "".join(
        f"{serialize_tree(key)} = {serialize_tree(value, False, '=')}\n"
        for key, value in document.items()
    )


def _build_pathological_toml(text, random):
    """Returns TOML that may cause quadratic parse time or a stack overflow."""
    size, depth = random.choice((50, 2000, 25_000)), random.randrange(470, 500)
    return random.choice(
        (
            f"{'a.' * size}a = 1\n{text}",
            f"{text}\n[{'a.' * size}a]\nb = 1",
            f"{text}\nextra = {'[' * depth}{']' * depth}",
            f'{text}\nextra = "' + '\\"' * size,
            text.replace("effects = [", "effects = [" + '"x",' * (size // 2), 1),
            text + "\n#" * size * 2,
        )
    )


def generate_file_trials(random):
    with TemporaryDirectory() as directory:
        while True:
            yield (
                partial(_check_file, Path(directory) / "own.toml"),
                build_mutated_lifecycle(random),
            )


def _check_file(path, content):
    path.write_bytes(content)
    try:
        lifecycle = check_lifecycle(read_lifecycle_file(path))
    except InputError as error:
        assert 0 < len(str(error)) < 10_000, f"the error message has {len(str(error))} characters"
        return "not TOML" if "TOML" in str(error) or "UTF-8" in str(error) else "rejected"
    text = content.decode("utf-8-sig")
    _assert_matches_document(lifecycle, tomllib.loads(text))
    render_state_diagram(lifecycle)
    for state, outcomes in _drive_to_each_state(text):
        if all(outcome.status == "applied" for outcome in outcomes):
            assert outcomes[-1].state == state, f"state is {outcomes[-1].state}, expected {state}"
    return "read"


def _assert_matches_document(lifecycle, document):
    assert (lifecycle.name, lifecycle.deadline) == (document["name"], document.get("deadline"))
    assert [
        (
            name,
            state.terminal,
            state.allocate,
            state.cleanup,
            state.timeout and (state.timeout.edge, state.timeout.seconds),
        )
        for name, state in lifecycle.states.items()
    ] == [
        (
            name,
            state.get("terminal", False),
            state.get("allocate", False),
            state.get("cleanup"),
            _get_timeout(state),
        )
        for name, state in document["states"].items()
    ]
    assert [
        (name, edge.sources, edge.to, [*edge.effects], edge.overtakes)
        for name, edge in lifecycle.edges.items()
    ] == [
        (
            name,
            {*edge.get("from", ())},
            edge.get("to"),
            edge.get("effects", []),
            edge.get("overtakes", False),
        )
        for name, edge in document["edges"].items()
    ]


def _get_timeout(state):
    return state.get("timeout") and (state["timeout"]["edge"], state["timeout"]["seconds"])


def _drive_to_each_state(text):
    graph = LifecycleGraph(text)
    for state, path in graph.find_routes().items():
        yield (
            state,
            create_rules_with_lifecycles(text).send(set_courier(), *graph.build_decisions(path)),
        )


def build_mutated_configuration(random):
    files = [build_mutated_lifecycle(random).decode(errors="replace") for _ in range(2)]
    fields = {
        "partitions": random.choice((*[1] * 20, 0, -1, 2**31 - 1)),
        "lifecycles": files[: random.choice((1, 1, 1, 1, 1, 1, 2, 0))],
    }
    value = reference_avro.write("configuration", fields)
    return Record(mutate_bytes(value, random) if random.random() < 0.15 else value)


def generate_configuration_trials(random):
    while True:
        yield _check_record, build_mutated_configuration(random)


def _check_record(record):
    rules, entry = Rules(), decode_fuzz_record(record)
    result = check_decoded_entry(record, entry)
    check_entry_outcome(rules, entry)
    for text in entry.record.lifecycles if isinstance(entry, Control) else ():
        _assert_matches_document(parse_lifecycle(text), tomllib.loads(text))
        # Lifecycles on the log are assumed to be valid. An invalid lifecycle may park an operation.
        with suppress(RuleExecutionError):
            list(_drive_to_each_state(text))
    return result
