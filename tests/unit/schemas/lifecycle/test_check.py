"""Each lifecycle validation error reports its line number, in every TOML layout."""

import copy
import json
import tomllib

import pytest

from orderlane.schemas.errors import InputError
from orderlane.schemas.lifecycle.catalog import get_cached_catalog
from orderlane.schemas.lifecycle_check import check_lifecycle
from tests.support.lifecycles import HIRE, LAUNDRY, apply_replacements, collect_lifecycle_errors

VALID_DOCUMENT = tomllib.loads(HIRE)
TERMINAL_STATE = {"terminal": True}


def build_timeout_change(edge, seconds=60):
    return {"states.booked.timeout": {"edge": edge, "seconds": seconds}}


def build_effects_change(edge, names):
    return {f"edges.{edge}.effects": names.split()}


PARTIAL_CAPTURE_EDGE = {
    "edges.PART": {"from": ["booked"], "to": "end", "effects": ["capture_fulfilled"]}
}
IDLE_EDGE = {"edges.IDLE": {"from": ["booked"], "to": "booked"}}

# Maps error text to (changes that cause it, path of the reported key or item). None deletes a key.
CASES = {
    "effect 'hodl' is not defined; did you mean hold?": (
        build_effects_change("BOOK", "occupy_merchant hodl"),
        "edges.BOOK.effects.hodl",
    ),
    "state 'boked' is not defined; did you mean booked?": (
        {"edges.SCRAP.from": ["state", "boked"]},
        "edges.SCRAP.from.boked",
    ),
    "state 'nowhere' is not defined": ({"edges.PAY.to": "nowhere"}, "edges.PAY.to"),
    "edge 'X1' is not defined": ({"states.booked.cleanup": "X1"}, "states.booked.cleanup"),
    "edge 'X2' is not defined": (build_timeout_change("X2"), "states.booked.timeout"),
    "edge 'X3' is not defined": ({"deadline": "X3"}, "deadline"),
    "unknown field `efects`": ({"edges.PAY.efects": []}, "edges.PAY.efects"),
    "unknown field `title`": ({"title": "Bikes"}, "title"),
    "edge ASK has neither `from` nor `to`": ({"edges.ASK.to": None}, "edges.ASK"),
    "edge PAY from: Expected `array`": ({"edges.PAY.from": "booked"}, "edges.PAY.from"),
    "state end terminal: Expected `bool`": ({"states.end.terminal": "yes"}, "states.end.terminal"),
    "state booked timeout: Expected `int`": (
        build_timeout_change("SCRAP", "5m"),
        "states.booked.timeout",
    ),
    "lifecycle name 'Bike hire' must be": ({"name": "Bike hire"}, "name"),
    "state name 'Lost' must be": ({"states.Lost": TERMINAL_STATE}, "states.Lost"),
    "edge name 'lose' must be": ({"edges.lose": {"to": "end"}}, "edges.lose"),
    "REFUND is reserved for a built-in operation": (
        {"edges.REFUND": {"to": "end"}},
        "edges.REFUND",
    ),
    "F-READY has different fields": ({"edges.F-READY": {"to": "end"}}, "edges.F-READY"),
    "no edge creates an order": ({"edges.ASK": None}, "edges"),
    "effect schedule is invalid on non-root edge": (
        build_effects_change("PAY", "free_merchant schedule"),
        "edges.PAY.effects.schedule",
    ),
    "requires `from` on edge PAY": (
        {"edges.PAY.from": None},
        "edges.PAY.effects.free_merchant",
    ),
    "edge PAY has duplicate effect free_merchant": (
        build_effects_change("PAY", "free_merchant free_merchant"),
        "edges.PAY.effects.free_merchant",
    ),
    "edge PAY has terminal state end in `from`": (
        {"edges.PAY.from": ["booked", "end"]},
        "edges.PAY.from.end",
    ),
    "terminal state end cannot set `allocate`": (
        {"states.end.allocate": True},
        "states.end.allocate",
    ),
    "a one-shot timer cannot trigger edge ASK": ({"deadline": "ASK"}, "deadline"),
    "a one-shot timer cannot trigger edge PART": (
        PARTIAL_CAPTURE_EDGE | {"deadline": "PART"},
        "deadline",
    ),
    "one-shot timer cannot trigger edge IDLE:": (IDLE_EDGE | {"deadline": "IDLE"}, "deadline"),
    "a one-shot timer cannot trigger edge IDLE": (
        IDLE_EDGE | build_effects_change("IDLE", "activate"),
        "edges.IDLE.effects.activate",
    ),
    "a one-shot timer cannot trigger edge PAY": (
        {"deadline": "PAY", "edges.UNDO": {"from": ["state"], "to": "booked"}},
        "deadline",
    ),
    "PAY has effect activate, so activate_at": (
        build_effects_change("PAY", "free_merchant activate") | build_timeout_change("PAY"),
        "states.booked.timeout",
    ),
    "edge PAY has effect activate": (
        build_effects_change("PAY", "free_merchant activate") | {"deadline": "PAY"},
        "deadline",
    ),
    "timeout edge PART must not require field": (
        PARTIAL_CAPTURE_EDGE | build_timeout_change("PART"),
        "states.booked.timeout",
    ),
    "FETCH is not legal in state booked": (build_timeout_change("FETCH"), "states.booked.timeout"),
    "timeout of state booked must be 1 to": (
        build_timeout_change("SCRAP", 0),
        "states.booked.timeout",
    ),
    "FORGET is not legal in state booked": (
        {"states.booked.cleanup": "FORGET"},
        "states.booked.cleanup",
    ),
    "cleanup edge FETCH has rejectable effect": (
        {"states.state.cleanup": "FETCH"},
        "states.state.cleanup",
    ),
    "booked cannot apply effect settle: payment status is authorized, expected captured": (
        build_effects_change("PAY", "free_merchant settle"),
        "edges.PAY.effects.settle",
    ),
    "FETCH from state state cannot apply effect commit_courier": (
        {"states.state.allocate": None},
        "edges.FETCH.effects.commit_courier",
    ),
    "FETCH from state state cannot apply effect commit_courier: delivery status is none": (
        {"states.state.allocate": None, "states.booked.allocate": True},
        "edges.FETCH.effects.commit_courier",
    ),
    "state parked sets `allocate`, but is reachable with delivery status committed": (
        {"states.parked.allocate": True},
        "states.parked.allocate",
    ),
    "is reachable with payment status settled": (
        build_effects_change("PAY", "free_merchant capture settle"),
        "states.state.allocate",
    ),
    "cannot apply effect release_courier: the payment to the courier is already settled": (
        build_effects_change("HAND-OVER", "settle release_courier"),
        "edges.HAND-OVER.effects.release_courier",
    ),
    "lost is unreachable": ({"states.lost": TERMINAL_STATE}, "states.lost"),
    "state stuck has no path to a terminal state": (
        {
            "states.stuck": {"cleanup": "STICK"},
            "edges.STICK": {"from": ["booked", "stuck"], "to": "stuck"},
        },
        "states.stuck",
    ),
    "from state booked terminates an order with an open payment hold; add effect release_hold": (
        build_effects_change("SCRAP", "free_merchant release_courier"),
        "edges.SCRAP",
    ),
    "an unsettled captured payment; add effect settle": (
        build_effects_change("HAND-OVER", "deliver"),
        "edges.HAND-OVER",
    ),
    "an unreleased merchant slot; add effect free_merchant": (
        build_effects_change("FORGET", ""),
        "edges.FORGET",
    ),
    "SCRAP from state state terminates an order with an unreleased courier slot": (
        build_effects_change("SCRAP", "release_hold free_merchant"),
        "edges.SCRAP",
    ),
    "state parked has no cleanup edge": (
        {"states.parked": {"allocate": False}},
        "states.parked",
    ),
    "the cleanup edges of state parked form a cycle: parked -> waiting -> parked": (
        {
            "states.parked.cleanup": "AWAY",
            "states.waiting": {"cleanup": "BACK"},
            "edges.AWAY": {"from": ["parked"], "to": "waiting"},
            "edges.BACK": {"from": ["waiting"], "to": "parked"},
        },
        "states.parked.cleanup",
    ),
}


def build_edge_change(name, sources, **keys):
    return {f"edges.{name}": {"from": sources.split(), **keys}}


def build_delivery_timeout_change(stage, edge, seconds=60):
    return {"delivery_timeouts": {stage: {"edge": edge, "seconds": seconds}}}


NOTE_EDGE = build_edge_change("NOTE", "booked state")
LAPSE_EDGE = build_edge_change("LAPSE", "state", effects=["release_courier"])
GUARDED_EDGE = build_edge_change("GO", "asked", to="booked", when="true", effects=["hold"])
ON_PROPOSED = "delivery_timeouts.proposed"

CASES |= {
    "`when` of edge PAY has the unknown variable good; did you mean goods?": (
        {"edges.PAY.when": "good > 1"},
        "edges.PAY.when",
    ),
    "`when` of edge PAY is not valid CEL": ({"edges.PAY.when": ""}, "edges.PAY.when"),
    "sets `message` without `when`": ({"edges.PAY.message": "No."}, "edges.PAY.message"),
    "`message` of edge PAY has the control character U+0000": (
        {"edges.PAY.when": "true", "edges.PAY.message": "a\0"},
        "edges.PAY.message",
    ),
    "`when` of edge PAY has the control character U+001B": (
        {"edges.PAY.when": "lane == '\x1b'"},
        "edges.PAY.when",
    ),
    "`description` of state end has 501 characters": (
        {"states.end.description": "x" * 501},
        "states.end.description",
    ),
    "cleanup edge FORGET has `when`": ({"edges.FORGET.when": "true"}, "states.asked.cleanup"),
    "timeout edge PAY has `when`": (
        {"edges.PAY.when": "true"} | build_timeout_change("PAY"),
        "states.booked.timeout",
    ),
    "deadline edge GO has `when`": (GUARDED_EDGE | {"deadline": "GO"}, "deadline"),
    "activation edge GO has `when`": (
        GUARDED_EDGE | build_effects_change("GO", "hold activate"),
        "edges.GO.effects.activate",
    ),
    "delivery timeout edge LAPSE has `when`": (
        LAPSE_EDGE
        | {"edges.LAPSE.when": "true"}
        | build_delivery_timeout_change("proposed", "LAPSE"),
        ON_PROPOSED,
    ),
    "cleanup edge SCRAP is stationary in state booked": (
        {"edges.SCRAP.stay_in": ["booked"]},
        "states.booked.cleanup",
    ),
    "timeout edge NOTE is stationary": (
        NOTE_EDGE | build_timeout_change("NOTE"),
        "states.booked.timeout",
    ),
    "deadline edge NOTE is stationary": (NOTE_EDGE | {"deadline": "NOTE"}, "deadline"),
    "activation edge NOTE is stationary": (
        NOTE_EDGE | build_effects_change("NOTE", "activate"),
        "edges.NOTE.effects.activate",
    ),
    "cleanup edge SCRAP is not legal in state state at delivery stage proposed": (
        {"edges.SCRAP.delivery": ["none"]},
        "states.state.cleanup",
    ),
    "SCRAP from state booked cannot apply effect release_hold: payment status is captured": (
        build_edge_change("CHARGE", "booked", effects=["capture"]),
        "edges.SCRAP.effects.release_hold",
    ),
    "FORGET from state asked terminates an order with an open payment hold": (
        {"edges.BOOK.stay_in": ["asked"]},
        "edges.FORGET",
    ),
    "delivery stage none cannot have a timeout": (
        LAPSE_EDGE | build_delivery_timeout_change("none", "LAPSE"),
        "delivery_timeouts.none",
    ),
    "timeout of delivery stage proposed must be 1 to": (
        LAPSE_EDGE | build_delivery_timeout_change("proposed", "LAPSE", 0),
        ON_PROPOSED,
    ),
    "delivery_timeout proposed seconds: Expected `int`": (
        build_delivery_timeout_change("proposed", "SCRAP", "1m"),
        f"{ON_PROPOSED}.seconds",
    ),
    "NOTE keeps delivery stage proposed": (
        NOTE_EDGE | build_delivery_timeout_change("proposed", "NOTE"),
        ON_PROPOSED,
    ),
    "ASK is a root edge": (build_delivery_timeout_change("proposed", "ASK"), ON_PROPOSED),
    "delivery timeout edge PART must not require field": (
        PARTIAL_CAPTURE_EDGE | build_delivery_timeout_change("proposed", "PART"),
        ON_PROPOSED,
    ),
    "LAPSE is not legal in state state at delivery stage proposed: delivery status is proposed": (
        LAPSE_EDGE
        | {"edges.LAPSE.delivery": ["none"]}
        | build_delivery_timeout_change("proposed", "LAPSE"),
        ON_PROPOSED,
    ),
    "LAPSE is never sent": (
        LAPSE_EDGE | build_delivery_timeout_change("arrived", "LAPSE"),
        "delivery_timeouts.arrived",
    ),
    # Closing charges on VOID settle the payment, after which the courier cannot be released.
    "release_courier fails because the payment to the courier is already settled": (
        {"states.void": {"cleanup": "CLOSE"}}
        | build_edge_change("VOID", "state", to="void", effects=["release_hold"])
        | build_edge_change("CLOSE", "void", to="end", delivery=["none"])
        | build_edge_change("LAPSE", "void", effects=["release_courier"])
        | build_delivery_timeout_change("proposed", "LAPSE"),
        ON_PROPOSED,
    ),
    "`overdue_seconds` of state booked must be 1 to": (
        {"states.booked.overdue_seconds": 0},
        "states.booked.overdue_seconds",
    ),
    "terminal state end cannot set `overdue_seconds`": (
        {"states.end.overdue_seconds": 1},
        "states.end.overdue_seconds",
    ),
    "sets `ready` without `allocate`": ({"states.booked.ready": True}, "states.booked.ready"),
    "has state asked in `stay_in` but not in `from`": (
        {"edges.PAY.stay_in": ["asked"]},
        "edges.PAY.stay_in.asked",
    ),
    "has state asked in `actors_from` but not in `from`": (
        {"edges.PAY.actors": ["customer"], "edges.PAY.actors_from": ["asked"]},
        "edges.PAY.actors_from.asked",
    ),
    "edge NOTE has no `to`": (NOTE_EDGE | {"edges.NOTE.stay_in": ["booked"]}, "edges.NOTE.stay_in"),
    **{
        f"root edge ASK cannot set `{key}`": ({f"edges.ASK.{key}": [value]}, f"edges.ASK.{key}")
        for key, value in {"actors": "customer", "delivery": "none", "stay_in": "asked"}.items()
    },
    **{
        f"sets `{key}` without `actors`": ({f"edges.PAY.{key}": ["booked"]}, f"edges.PAY.{key}")
        for key in ("actors_from", "actor_attributes")
    },
    "'driver'; use customer, merchant, courier": (
        {"edges.PAY.actors": ["driver"]},
        "edges.PAY.actors",
    ),
    "has 51 `actor_attributes`": (
        {"edges.PAY.actors": ["courier"], "edges.PAY.actor_attributes": [*map(str, range(51))]},
        "edges.PAY.actor_attributes",
    ),
    "has the invalid attribute key": (
        {"edges.PAY.actors": ["courier"], "edges.PAY.actor_attributes": ["a", "k" * 201]},
        f"edges.PAY.actor_attributes.{'k' * 201}",
    ),
    "edge NOTE is never legal: in state booked, effect arrive fails": (
        NOTE_EDGE | build_effects_change("NOTE", "arrive"),
        "edges.NOTE",
    ),
    "edge AMEND has a built-in action's name": (
        build_edge_change("AMEND", "booked"),
        "edges.AMEND",
    ),
    "so it cannot be stationary or have `actors`": (
        {"edges.AMEND": VALID_DOCUMENT["edges"]["PAY"] | {"actors": ["customer"]}},
        "edges.AMEND",
    ),
    "parked sets `allocate`, but is reachable with delivery status committed; remove": (
        {"states.parked.allocate": True, "edges.FETCH.delivery": ["proposed"]},
        "states.parked.allocate",
    ),
}


def apply_changes(changes):
    document = copy.deepcopy(VALID_DOCUMENT)
    for path, value in changes.items():
        *keys, last = path.split(".")
        table = document
        for key in keys:
            table = table[key]
        table[last] = copy.deepcopy(value)
        if value is None:
            del table[last]
    return document


def format_value(path, value, multiline):
    """Returns `value` as TOML, with a `|path|` marker before each key and item."""
    if isinstance(value, dict):
        return "{ " + ", ".join(format_pairs(path, value, multiline)) + " }"
    if isinstance(value, list):
        items = [f"|{path}.{element}|{json.dumps(element)}," for element in value]
        return ("\n" if multiline else " ").join(["[", *items, "]"])
    return json.dumps(value)


def format_pairs(path, table, multiline, prefix=""):
    return [
        f"|{path}.{key}|{prefix}{key} = {format_value(f'{path}.{key}', value, multiline)}"
        for key, value in table.items()
    ]


def generate_lines(document, layout, multiline):
    yield from format_pairs(
        "",
        {key: value for key, value in document.items() if not isinstance(value, dict)},
        multiline,
    )
    for kind in (key for key, value in document.items() if isinstance(value, dict)):
        yield f"|.{kind}|" + (f"[{kind}]" if layout == "inline" else "")
        if layout == "inline":
            yield from format_pairs(f".{kind}", document[kind], multiline)
            continue
        for name, definition in document[kind].items():
            marker, key_prefix = f"|.{kind}.{name}|", f'{kind}."{name}".' * (layout == "dotted")
            yield marker if key_prefix else f"{marker}[{kind}.{name}]"
            yield from format_pairs(f".{kind}.{name}", definition, multiline, key_prefix)


def render_document(document, layout, multiline):
    """Returns the text and the line number of each path. `multiline` adds TOML-like comments."""
    lines, line_numbers = [], {}
    toml_like_comment = (
        """ # [edges.PAY] to = "hodl", 'boked' "end" "settle" ] } \"\"\" """ * multiline
    )
    for line in "\n".join(generate_lines(document, layout, multiline)).split("\n"):
        parts = line.split("|")
        line_numbers = {path[1:]: len(lines) + 1 for path in parts[1::2]} | line_numbers
        if content := "".join(parts[::2]):
            lines += [content + toml_like_comment, *[toml_like_comment, ""] * multiline]
    return "\n".join(lines), line_numbers


@pytest.mark.parametrize("expected_message", CASES)
def test_a_problem_is_reported_with_its_line_in_every_layout(expected_message):
    changes, path = CASES[expected_message]

    for layout in "inline", "tables", "dotted":
        for multiline in False, True:
            assert (
                check_lifecycle(render_document(VALID_DOCUMENT, layout, multiline)[0]).name
                == "bike-hire"
            )
            text, line_numbers = render_document(apply_changes(changes), layout, multiline)

            reported_errors = [
                problem.partition(":")[0]
                for problem in collect_lifecycle_errors(text)
                if expected_message in problem
            ]
            assert reported_errors == [f"line {line_numbers[path]}"], (
                layout,
                multiline,
                collect_lifecycle_errors(text),
            )
            for problem in collect_lifecycle_errors(text):
                assert "; " in problem or " must be " in problem, f"no hint in {problem!r}"


def test_toml_like_strings_do_not_change_the_reported_line_number():
    text = 'name = """\n[a]\\"""\n{ #"""\ndeadline = \'\'\'\n"[\'\'\'\'\ntitle = "\\"["\n[states]'

    assert collect_lifecycle_errors(text) == [
        "line 6: the lifecycle: unknown field `title`; "
        "use name, states, edges, deadline, currencies, delivery_timeouts"
    ]


def test_at_most_ten_problems_are_reported_in_line_order():
    edges = "".join(f'E{index} = {{ to = "s{index}" }}\n' for index in range(11))

    reported_errors = collect_lifecycle_errors(
        f'name = "x"\n[edges]\n{edges}[states]\na = {{ cleanup = "Z" }}'
    )

    assert [problem.split()[1] for problem in reported_errors] == [
        f"{line_number}:" for line_number in (*range(3, 12), 15)
    ]


def test_an_active_edge_cannot_be_redefined_with_other_fields():
    other = apply_replacements(HIRE, ("BOOK", "L-DROP"))
    check_lifecycle(other)

    with pytest.raises(InputError, match="L-DROP has different fields"):
        check_lifecycle(other, get_cached_catalog((LAUNDRY,)))
