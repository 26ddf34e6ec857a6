"""Compiles an edge's `when` expression, which is CEL, if its types and its cost are valid."""

import re
import sys
from collections.abc import Callable, Mapping
from functools import cache, lru_cache
from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec
from typing import Any, NamedTuple

from ..errors import InputError
from ..messages.validation import truncate_text
from .expression_analysis import analyze_expression
from .expression_types import BOOL, TIME_VARIABLES

__all__ = ["MAX_CHARACTERS", "MAX_COST", "TIME_VARIABLES", "check_expression", "compile_expression"]

MAX_CHARACTERS = 500
MAX_COST = 8000
"""About a millisecond with the largest attributes and charges."""
_DURATION_CALL = re.compile(r"""duration\(['"]-?(0|(\d+(\.\d+)?(h|m|s|ms|us|ns))+)['"]\)""")


class Expression(NamedTuple):
    variables: tuple[str, ...]
    evaluate: Callable[[Mapping[str, object]], object]


@lru_cache(maxsize=4096)
def compile_expression(source: str) -> Expression:
    """Raises `InputError` if `source` is invalid, exceeds a limit or has an unknown name."""
    if len(source) > MAX_CHARACTERS:
        problem = f"has {len(source):,} characters, and the limit is {MAX_CHARACTERS}"
        raise InputError(f"{problem}; compute the result in your service, and send an attribute")
    analysis = analyze_expression(source)
    if analysis.type_name != BOOL.name:
        problem = f"does not evaluate to true or false, but to type {analysis.type_name}"
        raise InputError(f"{problem}; write a comparison")
    if analysis.cost > MAX_COST:
        problem = f"is too costly: {analysis.cost:,} units in the worst case, limit {MAX_COST:,}"
        raise InputError(f"{problem}; use fewer or shorter macros, and do not nest them")
    try:
        program = _load_cel().compile(source)
    except ValueError as error:
        cause = re.search(r"<input>:(\d+):(\d+): (.*?)(?: expecting|\n|$)", str(error))
        location = f" at its line {cause[1]}, column {cause[2]}: {cause[3]}" if cause else ""
        raise InputError(f"is not valid CEL{truncate_text(location)}; correct the syntax") from None
    return Expression(analysis.variables, program.execute)


def check_expression(source: str) -> None:
    """Compiles `source`, and evaluates its conversions of literals. Raises `InputError`."""
    compile_expression(source)
    for call in analyze_expression(source).literal_conversions:
        if not _is_valid_conversion(call):
            hint = 'write it like int("5"), duration("1h30m") or timestamp("2027-01-04T12:00:00Z")'
            raise InputError(f"has the invalid literal {truncate_text(call)}; {hint}")


def _is_valid_conversion(call: str) -> bool:
    try:
        _load_cel().compile(call).execute({})
    except RuntimeError, ArithmeticError, ValueError:
        return False
    # The library ignores whatever follows a valid prefix, and reads "1h 30m" as one hour.
    return not call.startswith("duration") or bool(_DURATION_CALL.fullmatch(call))


@cache
def _load_cel() -> Any:
    """Loads only the package's extension module. `import cel` also loads a REPL, in 0.25 s."""
    if "cel.cel" not in sys.modules:
        package = find_spec("cel")
        spec = package and PathFinder.find_spec("cel.cel", package.submodule_search_locations)
        if not (spec and spec.loader):
            raise ModuleNotFoundError("the package common-expression-language is not installed")
        spec.loader.exec_module(sys.modules.setdefault("cel.cel", module_from_spec(spec)))
    return sys.modules["cel.cel"]
