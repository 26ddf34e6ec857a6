"""Parses a lifecycle from TOML, and reports each problem with its line number."""

import re
import tomllib
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from contextlib import suppress
from difflib import get_close_matches
from hashlib import sha256
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple, get_args

import msgspec

from ..errors import InputError
from ..messages.validation import CURRENCY_PATTERN, truncate_text
from ..trees import MAX_DEPTH, is_too_deep
from .effects import DELIVERY_STAGES, EFFECTS
from .model import NO_COURIER, Actor, Edge, Lifecycle, State, Timeout

SHIPPED_LIFECYCLES = ("delivery", "food", "pickup")
_SUPERSEDED_DIGESTS = {
    "7a5bc3511a8f577368977ce0d88c6d7ddf13ed080ae7982959054cc9ec6b1742",
    "81465685eb7e117db37bc0d4de5d16b1919a785ccebcb683f8c27a89d462f782",
}
"""The SHA-256 of each lifecycle file from an earlier release that this release has changed."""
MAX_FILE_BYTES = 64 * 1024
_MAX_KEY_PARTS = 100
_DOTTED_KEY_PART = re.compile(r"""\.[ \t]*[\w"'-]""")
MAX_STATES = 100
MAX_EDGES = 200
MAX_TEXT_CHARACTERS = 500
_MAX_PROBLEMS = 10
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
_SIZE_HINT = "remove comments, or split the lifecycle"
_LOWERCASE_NAME = re.compile("[a-z][a-z0-9_-]{0,59}")
_UPPERCASE_NAME = re.compile("[A-Z][A-Z0-9_-]{0,59}")
_TOKEN = re.compile(
    r'''"""(?:\\[\s\S]|[^\\])*?"{3,5}|"(?:\\.|[^\\"])*"|'''
    r"""'''[\s\S]*?'{3,5}|'[^']*'|#.*|[\w-]+|\S|\n"""
)


class Problem(NamedTuple):
    keys: tuple[str, ...]
    """The key path of the invalid value."""
    message: str
    token: str = ""
    """The token that locates the problem within a multi-line value."""


def read_shipped_lifecycle(name: str) -> str:
    return (files("orderlane.schemas") / "lifecycles" / f"{name}.toml").read_text(encoding="utf-8")


def get_shipped_replacement(name: str, text: str) -> str | None:
    """Returns the current shipped file if `text` is a superseded version, and otherwise None."""
    is_superseded = sha256(text.encode()).hexdigest() in _SUPERSEDED_DIGESTS
    return read_shipped_lifecycle(name) if is_superseded else None


def read_lifecycle_file(source: str | Path) -> str:
    """Returns the text of file `source`, falling back to the shipped lifecycle named `source`."""
    if source in SHIPPED_LIFECYCLES and not Path(source).is_file():
        return read_shipped_lifecycle(str(source))
    try:
        with Path(source).open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
        if len(content) > MAX_FILE_BYTES:
            cause = f"file {source} is larger than 64 KiB, the limit for a lifecycle"
            raise InputError(f"{cause}; {_SIZE_HINT}")
        return content.decode("utf-8-sig").replace("\r\n", "\n")
    except OSError as error:
        hint = f"the shipped lifecycles are {', '.join(SHIPPED_LIFECYCLES)}"
        raise InputError(f"cannot read file {source}: {error.strerror}; {hint}") from None
    except UnicodeDecodeError:
        raise InputError(f"file {source} is not UTF-8 text; save the file as UTF-8") from None


def parse_lifecycle(text: str) -> Lifecycle:
    """Parses `text` and checks its types, names and references. `check_lifecycle` checks paths."""
    document = read_toml(text)
    raise_for_problems(text, _find_type_errors(document))
    lifecycle = msgspec.convert(document, Lifecycle)
    if len(lifecycle.states) > MAX_STATES or len(lifecycle.edges) > MAX_EDGES:
        counts = f"the lifecycle has {len(lifecycle.states)} states, {len(lifecycle.edges)} edges"
        limits = f"the limits are {MAX_STATES} states and {MAX_EDGES} edges"
        raise InputError(f"{counts}, so split it; {limits}")
    raise_for_problems(text, _find_invalid_names(lifecycle))
    raise_for_problems(text, _find_unknown_references(lifecycle))
    raise_for_problems(text, _find_invalid_texts(lifecycle))
    return lifecycle


def read_toml(text: str) -> dict[str, Any]:
    """Parses TOML with size and depth limits, which `tomllib` lacks."""
    _check_size_limits(text)
    try:
        with suppress(RecursionError):
            if not is_too_deep(document := tomllib.loads(text)):
                return document
    except ValueError as error:
        cause, separator, location = str(error).rpartition(" (at ")
        raise InputError(f"invalid TOML: {truncate_text(cause)}{separator}{location}") from None
    raise InputError(f"invalid TOML: nesting exceeds {MAX_DEPTH} levels")


def _check_size_limits(text: str) -> None:
    if (size := len(text.encode())) > MAX_FILE_BYTES:
        cause = f"the file is larger than 64 KiB, the lifecycle limit, got {size:,} bytes"
        raise InputError(f"{cause}; {_SIZE_HINT}")
    # tomllib's memory use is quadratic in a dotted key's part count. A 60 KB key needs gigabytes.
    for line_number, line in enumerate(text.split("\n"), 1):
        if len(_DOTTED_KEY_PART.findall(line)) >= _MAX_KEY_PARTS:
            message = f"a key has more than {_MAX_KEY_PARTS} parts joined by dots; split the key"
            raise InputError(f"line {line_number}: {message}")


def raise_for_problems(text: str, problems: Iterable[Problem]) -> None:
    """Raises `InputError` if there are `problems`, listing each with its line number in `text`."""
    unique_problems: dict[tuple[object, ...], Problem] = {}
    for problem in problems:
        unique_problems.setdefault((problem.keys, problem.token), problem)
        if len(unique_problems) == _MAX_PROBLEMS:
            break
    if located_problems := sorted(
        (_find_line_number(text, problem), problem.message) for problem in unique_problems.values()
    ):
        raise InputError("\n".join(f"line {line}: {message}" for line, message in located_problems))


def _find_type_errors(document: dict[str, Any]) -> Iterator[Problem]:
    """Converts each state and edge separately, because msgspec's errors omit table keys."""
    top_level = dict(document)
    for table, expected_type in ("states", State), ("edges", Edge), ("delivery_timeouts", Timeout):
        if isinstance(top_level.get(table), dict):
            for name, value in top_level[table].items():
                yield from _check_type(value, expected_type, (table, name))
            top_level[table] = {}
    yield from _check_type(top_level, Lifecycle, ())


def _check_type(
    value: object, expected_type: type[msgspec.Struct], keys: tuple[str, ...]
) -> Iterator[Problem]:
    try:
        msgspec.convert(value, expected_type)
    except msgspec.ValidationError as error:
        message, _, location = str(error).partition(" - at `$.")
        path = re.findall(r"[a-z_]+", location) + re.findall("unknown field `(.*)`", message)
        message = message.removeprefix("Object ").replace("contains unknown", "unknown")
        message = truncate_text(message).replace("`object", "`table")
        label = f"{keys[0].removesuffix('s')} {truncate_text(keys[1])}" if keys else "the lifecycle"
        subject = f"{label} {path[0]}" if location else label
        hint = _get_type_hint(message, Timeout if path[:1] == ["timeout"] else expected_type, path)
        yield Problem((*keys, *path), f"{subject}: {message}; {hint}")


def _get_type_hint(message: str, table_type: type[msgspec.Struct], path: list[str]) -> str:
    if message.startswith("unknown field"):
        known_keys = table_type.__struct_encode_fields__
        return suggest_name("".join(path[-1:]), known_keys) or f"use {', '.join(known_keys)}"
    if message.startswith("Invalid enum"):
        return f"use {', '.join(get_args(Actor))}"
    return "add the key" if message.startswith("missing") else "write a value of the expected type"


def suggest_name(name: str, known_names: Iterable[str]) -> str | None:
    names = {known_name.lower(): known_name for known_name in known_names}
    close_matches = get_close_matches(truncate_text(name).lower(), names, n=1)
    return f"did you mean {names[close_matches[0]]}?" if close_matches else None


def _find_invalid_texts(lifecycle: Lifecycle) -> Iterator[Problem]:
    """Checks the texts that reach outcomes, terminals and PostgreSQL, which cannot store NUL."""
    texts: dict[tuple[str, str, str], str] = {}
    for name, state in lifecycle.states.items():
        texts["states", name, "description"] = state.description
    for name, edge in lifecycle.edges.items():
        texts["edges", name, "description"] = edge.description
        texts["edges", name, "message"] = edge.message or ""
        texts["edges", name, "when"] = re.sub("[\t\n]", " ", edge.when or "")
    for (table, name, key), text in texts.items():
        subject = f"`{key}` of {table.removesuffix('s')} {name}"
        if match := _CONTROL_CHARACTER.search(text):
            cause = f"{subject} has the control character U+{ord(match[0]):04X}"
            yield Problem((table, name, key), f"{cause}; remove the character")
        elif len(text) > MAX_TEXT_CHARACTERS and key != "when":
            cause = f"{subject} has {len(text):,} characters"
            yield Problem((table, name, key), f"{cause}; shorten it to {MAX_TEXT_CHARACTERS}")


def _find_invalid_names(lifecycle: Lifecycle) -> Iterator[Problem]:
    lowercase_rule = "up to 60 characters of a-z, 0-9, _ and -, beginning with a letter"
    if not _LOWERCASE_NAME.fullmatch(lifecycle.name):
        message = f"lifecycle name {truncate_text(lifecycle.name)!r} must be {lowercase_rule}"
        yield Problem(("name",), message)
    for name in lifecycle.states:
        if not _LOWERCASE_NAME.fullmatch(name):
            message = f"state name {truncate_text(name)!r} must be {lowercase_rule}"
            yield Problem(("states", name), message)
    for name, edge in lifecycle.edges.items():
        if not _UPPERCASE_NAME.fullmatch(name):
            uppercase_rule = lowercase_rule.replace("a-z", "A-Z")
            message = f"edge name {truncate_text(name)!r} must be {uppercase_rule}"
            yield Problem(("edges", name), message)
        if edge.to is None and not edge.sources:
            hint = "add `to` to create an order, or `from` for an edge that keeps the state"
            message = f"edge {truncate_text(name)} has neither `from` nor `to`; {hint}"
            yield Problem(("edges", name), message)
    for code in sorted(lifecycle.currencies):
        if not CURRENCY_PATTERN.fullmatch(code):
            message = f"currency {truncate_text(code)!r} must be three capital letters"
            yield Problem(("currencies",), message, code)


def _find_unknown_references(lifecycle: Lifecycle) -> Iterator[Problem]:
    known_names = {"state": [*lifecycle.states], "edge": [*lifecycle.edges], "effect": [*EFFECTS]}
    known_names["delivery stage"] = [NO_COURIER, *DELIVERY_STAGES]
    for keys, category, name in _iterate_references(lifecycle):
        if name is not None and name not in known_names[category]:
            hint = suggest_name(name, known_names[category])
            if hint is None and category in ("state", "edge"):
                hint = f"add it under [{category}s], or correct the name"
            hint = hint or f"use {', '.join(known_names[category])}"
            yield Problem(keys, f"{category} {truncate_text(name)!r} is not defined; {hint}", name)


def _iterate_references(lifecycle: Lifecycle) -> Iterator[tuple[tuple[str, ...], str, str | None]]:
    """Yields the key path, the category and the name of each reference."""
    yield ("deadline",), "edge", lifecycle.deadline
    for stage, timeout in lifecycle.delivery_timeouts.items():
        yield ("delivery_timeouts", stage), "delivery stage", stage
        yield ("delivery_timeouts", stage), "edge", timeout.edge
    for name, state in lifecycle.states.items():
        yield ("states", name, "cleanup"), "edge", state.cleanup
        yield ("states", name, "timeout"), "edge", state.timeout.edge if state.timeout else None
    for name, edge in lifecycle.edges.items():
        yield ("edges", name, "to"), "state", edge.to
        for key, category, values in (
            ("from", "state", edge.sources),
            ("stay_in", "state", edge.stay_in),
            ("actors_from", "state", edge.actors_from),
            ("delivery", "delivery stage", edge.delivery),
        ):
            yield from ((("edges", name, key), category, value) for value in sorted(values))
        yield from ((("edges", name, "effects"), "effect", effect) for effect in edge.effects)


def _find_line_number(text: str, problem: Problem) -> int:
    """Finds the line that defines `problem.keys` by bisection, as tomllib reports no positions."""

    def has_keys(statement: list[re.Match[str]]) -> bool:
        node: Any = tomllib.loads(text[: statement[-1].end()])
        for key in problem.keys:
            node = node.get(key) if isinstance(node, dict) else None
        return node is not None

    statements = list(_split_statements(text))
    index = bisect_left(statements, True, key=has_keys)
    if not problem.keys or index == len(statements):
        return 1
    # An inline table or an array may span several lines.
    tokens, token_index = statements[index], 0
    words = [token[0].strip("\"'") for token in tokens]
    for word in *problem.keys, problem.token:
        if word and word in words[token_index:]:
            token_index = words.index(word, token_index)
    return text.count("\n", 0, tokens[token_index].start()) + 1


def _split_statements(text: str) -> Iterator[list[re.Match[str]]]:
    """Yields the tokens of each table header and key/value pair. `text` must be valid TOML."""
    tokens: list[re.Match[str]] = []
    depth = 0
    for token in _TOKEN.finditer(text + "\n"):
        depth += (token[0] in "[{") - (token[0] in "]}")
        if token[0][0] not in "#\n":
            tokens.append(token)
        elif tokens and not depth:
            yield tokens
            tokens = []
