"""Infers the type and the worst-case cost of a CEL expression, which the CEL library cannot.

The analysis covers every branch. It accepts a subset of CEL, and never evaluates anything.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from ..errors import InputError
from ..messages.validation import truncate_text
from . import expression_types as types
from .expression_types import BOOL, NULL, STRING, Type
from .parser import suggest_name

MAX_DEPTH = 32
MACROS = ("all", "exists", "exists_one")

_TOKEN = re.compile(
    r"""//.*|[rR]('{3}|"{3}|['"])[\s\S]*?\1|('{3}|"{3}|['"])(?:\\[\s\S]|[^\\])*?\2"""
    r"|0x\w+|(?:\d*\.)?\d+(?:[eE][+-]?\d+)?[uU]?|\w+|&&|\|\||[<>=!]=|\S"
)
_PRECEDENCE_LEVELS = ("||", "&&", "< <= > >= == != in", "+ -", "* / %")
_PRECEDENCE = {
    operator: index for index, level in enumerate(_PRECEDENCE_LEVELS) for operator in level.split()
}
_CONSTANTS = {"true": BOOL, "false": BOOL, "null": NULL}
_OPERATOR_SPELLINGS = {"and": "&&", "or": "||", "=": "=="}
_TYPE_HINT = (
    "an attribute is text, so compare it with quoted text or convert it with int(), timestamp() "
    "or duration(); convert a number with double()"
)

# Costs are in the unit of `Type.size`, and were measured with the largest values of each variable.
_INPUT_COST_FACTOR = 5
_ITERATION_COST = 4
_CONVERSION_COSTS = {"duration": 80, "timestamp": 8, "string": 8, "double": 4}
_CHARACTERS_PER_SIZE_UNIT = 100


class Analysis(NamedTuple):
    type_name: str
    cost: int
    variables: tuple[str, ...]
    literal_conversions: list[str]
    """The calls that convert a literal string, such as `duration("5m")`."""


class _Node(NamedTuple):
    type: Type
    cost: int = 1
    depth: int = 1
    literal: str | None = None
    """The source of a string literal."""
    variable: str | None = None
    items: tuple[_Node, ...] = ()
    """The items of a list literal."""


def analyze_expression(source: str) -> Analysis:
    """Raises `InputError` for invalid syntax, an unknown name, a type error or excessive depth."""
    analyzer = _Analyzer(source)
    root = analyzer.parse_expression()
    analyzer.expect("")
    variables = tuple(sorted(analyzer.variables))
    input_cost = _INPUT_COST_FACTOR * sum(types.VARIABLES[name].size for name in variables)
    return Analysis(root.type.name, root.cost + input_cost, variables, analyzer.conversions)


class _Analyzer:
    """A recursive descent parser, whose methods return the type and cost of what they consume."""

    def __init__(self, source: str) -> None:
        tokens = [match[0] for match in _TOKEN.finditer(source) if not match[0].startswith("//")]
        self._stack = ["", *reversed(tokens)]
        self._nesting = 0
        self._macro_variables: dict[str, Type] = {}
        self.variables: set[str] = set()
        self.conversions: list[str] = []

    def parse_expression(self) -> _Node:
        self._nesting += 1
        _check_depth(self._nesting)
        node = self._parse_binary(0)
        if self._accept("?"):
            _check_condition(node, "?")
            if_true = self._parse_binary(0)
            self.expect(":")
            branches = if_true, self.parse_expression()
            result = _unify_types(branches)
            node = _build_node(result, [node, *branches], result.size)
        self._nesting -= 1
        return node

    def expect(self, token: str) -> None:
        if not self._accept(token):
            raise self._build_syntax_error(repr(token) if token else "an operator")

    def _accept(self, token: str) -> bool:
        if is_next := self._stack[-1] == token:
            self._stack.pop()
        return is_next

    def _build_syntax_error(self, expected: str) -> InputError:
        actual = repr(truncate_text(self._stack[-1])) if self._stack[-1] else "the end"
        expected = _OPERATOR_SPELLINGS.get(self._stack[-1].lower(), expected)
        return InputError(f"is not valid CEL at {actual}; write {expected} there")

    def _parse_name(self, expected: str = "a name") -> str:
        if not self._stack[-1].isidentifier():
            raise self._build_syntax_error(expected)
        return self._stack.pop()

    def _parse_items[T](self, parse_item: Callable[[], T], closer: str) -> list[T]:
        items = []
        while not self._accept(closer):
            items.append(parse_item())
            if not self._accept(","):
                self.expect(closer)
                break
        return items

    def _parse_binary(self, min_precedence: int) -> _Node:
        left = self._parse_unary()
        while (precedence := _PRECEDENCE.get(self._stack[-1], -1)) >= min_precedence:
            operator = self._stack.pop()
            left = _apply_operator(operator, left, self._parse_binary(precedence + 1))
        return left

    def _parse_unary(self) -> _Node:
        operators = []
        while self._stack[-1] in ("!", "-"):
            operators.append(self._stack.pop())
        node = self._parse_primary()
        while self._stack[-1] in (".", "["):
            node = self._parse_member(node) if self._stack.pop() == "." else self._parse_index(node)
        for operator in reversed(operators):
            node = _apply_overload(operator, types.OPERATORS[operator], [node])
        return node

    def _parse_primary(self) -> _Node:
        if self._accept("("):
            node = self.parse_expression()
            self.expect(")")
            return node
        if self._accept("["):
            items = self._parse_items(self.parse_expression, "]")
            result = types.build_list_type(_unify_types(items), len(items))
            return _build_node(result, items, result.size)._replace(items=tuple(items))
        if self._accept("{"):
            entries = self._parse_items(self._parse_entry, "}")
            keys, values = [key for key, _ in entries], [value for _, value in entries]
            result = types.build_map_type(_unify_types(keys), _unify_types(values), len(keys))
            return _build_node(result, keys + values, result.size)
        if literal := _parse_literal(self._stack[-1]):
            self._stack.pop()
            return literal
        name = self._parse_name("a value")
        return self._parse_function(name) if self._accept("(") else self._resolve_variable(name)

    def _parse_entry(self) -> tuple[_Node, _Node]:
        key = self.parse_expression()
        self.expect(":")
        return key, self.parse_expression()

    def _resolve_variable(self, name: str) -> _Node:
        if name in self._macro_variables:
            return _Node(self._macro_variables[name])
        if name not in types.VARIABLES:
            hint = _get_name_hint(name, [*types.VARIABLES, *self._macro_variables])
            raise InputError(f"has the unknown variable {truncate_text(name)}; {hint}")
        self.variables.add(name)
        return _Node(types.VARIABLES[name], variable=name)

    def _parse_function(self, name: str) -> _Node:
        arguments = self._parse_items(self.parse_expression, ")")
        if name == "has":
            if len(arguments) != 1:
                raise InputError(
                    f"passes {len(arguments)} arguments to has; write has(attributes.key)"
                )
            return _build_node(BOOL, arguments)
        if name not in types.FUNCTIONS:
            raise _build_function_error(name, [*types.FUNCTIONS, "has"])
        node = _apply_overload(f"{name}()", types.FUNCTIONS[name], arguments)
        if literal := arguments[0].literal:
            self.conversions.append(f"{name}({literal})")
        argument_size = arguments[0].type.size
        return node._replace(cost=node.cost + _CONVERSION_COSTS.get(name, 0) * argument_size)

    def _parse_member(self, receiver: _Node) -> _Node:
        name = self._parse_name()
        if not self._accept("("):
            return _select_field(receiver, name)
        if name in MACROS:
            return self._parse_macro(name, receiver)
        if name not in types.METHODS:
            raise _build_function_error(name, [*types.METHODS, *MACROS])
        arguments = self._parse_items(self.parse_expression, ")")
        if arguments and receiver.type == types.TIMESTAMP:
            raise InputError(f"passes a time zone to {name}; remove it, and compare in UTC")
        return _apply_overload(f"{name}()", types.METHODS[name], [receiver, *arguments])

    def _parse_index(self, receiver: _Node) -> _Node:
        index, container = self.parse_expression(), receiver.type
        self.expect("]")
        if container == types.CHARGE and index.literal:
            return _select_field(receiver, index.literal.strip("'\""))
        key, value = (container.item, container.value)
        if value is None:
            key, value = types.INT, container.item
        if not (key and value and key.name == index.type.name):
            raise _build_type_error("[]", [receiver, index])
        return _build_node(value, [receiver, index], value.size + index.type.size)

    def _parse_macro(self, name: str, receiver: _Node) -> _Node:
        if receiver.type.value:
            # The library iterates over a map in random order, so a replay could differ.
            cause = f"applies {name} to a map, whose order is undefined"
            raise InputError(
                f'{cause}; test a key with "key" in attributes, or iterate over a list'
            )
        if (item := receiver.type.item) is None:
            raise _build_type_error(f"{name}()", [receiver])
        outer_variables = self._macro_variables
        self._macro_variables = outer_variables | {self._parse_name(): item}
        self.expect(",")
        body = self.parse_expression()
        self.expect(")")
        self._macro_variables = outer_variables
        _check_condition(body, name)
        count, iteration_cost = receiver.type.max_count, _ITERATION_COST + item.size + body.cost
        return _build_node(BOOL, [receiver, body], count * iteration_cost)


def _parse_literal(token: str) -> _Node | None:
    if len(token) > 1 and token[-1] in "'\"":
        return _Node(Type(STRING.name, 1 + len(token) // _CHARACTERS_PER_SIZE_UNIT), literal=token)
    if re.match(r"\.?\d", token):
        is_integer = token.startswith("0x") or token.isdigit()
        return _Node(Type("uint" if token[-1] in "uU" else "int" if is_integer else "double"))
    return _Node(_CONSTANTS[token]) if token in _CONSTANTS else None


def _apply_operator(operator: str, left: _Node, right: _Node) -> _Node:
    operands = [left, right]
    if _PRECEDENCE[operator] == _PRECEDENCE["=="]:
        for first, second in (left, right), (right, left):
            for value in second.items or (second,):
                _check_compared_value(first.variable, value)
    if operator in ("==", "!=", "in"):
        # CEL defines values of different types as unequal, which would hide `attributes.n == 1`.
        other = right.type.item if operator == "in" else right.type
        names = {left.type.name, other.name} - {NULL.name} if other else set()
        if other is None or (len(names) > 1 and not names.issubset(types.NUMBERS)):
            raise _build_type_error(operator, operands)
        is_lookup = operator == "in" and right.type.value
        return _build_node(BOOL, operands, left.type.size if is_lookup else right.type.size)
    if operator == "+" and left.type.name == right.type.name == "list":
        item = _unify_types([_Node(operand.type.item or NULL) for operand in operands])
        result = types.build_list_type(item, left.type.max_count + right.type.max_count)
        return _build_node(result, operands, result.size)
    return _apply_overload(operator, types.OPERATORS[operator], operands)


def _check_compared_value(variable: str | None, value: _Node) -> None:
    """Rejects a comparison that is valid CEL, but cannot be what the author meant."""
    if variable in types.MONEY_VARIABLES and value.type.name == "double":
        hint = "write money in minor units, with no point: 1250 for 12.50"
        raise InputError(f"compares {variable} with a decimal number; {hint}")
    choices = types.VARIABLE_CHOICES.get(variable or "")
    if choices and value.literal and value.literal.removeprefix("r").strip("'\"") not in choices:
        problem = f"compares {variable} with {truncate_text(value.literal)}, which it never equals"
        raise InputError(f"{problem}; use {', '.join(choices)}")


def _apply_overload(
    name: str, overloads: dict[tuple[str, ...], str], arguments: list[_Node]
) -> _Node:
    result_name = overloads.get(tuple(argument.type.name for argument in arguments))
    if result_name is None:
        raise _build_type_error(name, arguments)
    size = sum(argument.type.size for argument in arguments if argument.type.name == STRING.name)
    result_size = max(size, STRING.size) if result_name == STRING.name else 1
    return _build_node(Type(result_name, result_size), arguments, size)


def _select_field(receiver: _Node, name: str) -> _Node:
    value = receiver.type.value
    if receiver.type == types.CHARGE and (value := types.CHARGE_FIELDS.get(name)) is None:
        hint = _get_name_hint(name, types.CHARGE_FIELDS)
        raise InputError(f"reads the unknown field {truncate_text(name)} of a charge; {hint}")
    if value is None:
        raise InputError(f"reads a field of a value of type {receiver.type.name}; remove .{name}")
    return _build_node(value, [receiver], value.size)


def _unify_types(nodes: Sequence[_Node]) -> Type:
    """Returns a type that bounds the values of all `nodes`, which must have the same type."""
    candidates = [node.type for node in nodes if node.type != NULL] or [NULL]
    if len(names := sorted({candidate.name for candidate in candidates})) > 1:
        cause = f"mixes the types {' and '.join(names)} in a list, a map or the branches of ?:"
        raise InputError(f"{cause}; use one type")
    items = [_Node(candidate.item) for candidate in candidates if candidate.item]
    values = [_Node(candidate.value) for candidate in candidates if candidate.value]
    return Type(
        names[0],
        max(candidate.size for candidate in candidates),
        max(candidate.max_count for candidate in candidates),
        _unify_types(items) if items else None,
        _unify_types(values) if values else None,
    )


def _build_node(result: Type, children: Sequence[_Node], extra_cost: int = 0) -> _Node:
    depth = 1 + max((child.depth for child in children), default=0)
    _check_depth(depth)
    return _Node(result, 1 + extra_cost + sum(child.cost for child in children), depth)


def _check_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        cause = f"nests or chains more than {MAX_DEPTH} operators or brackets"
        raise InputError(f"is too deep: it {cause}; simplify it, for example with `in` and a list")


def _check_condition(node: _Node, name: str) -> None:
    if node.type != BOOL:
        raise InputError(
            f"has type {node.type.name} as the condition of {name}; write a comparison"
        )


def _build_type_error(name: str, arguments: list[_Node]) -> InputError:
    names = " and ".join(argument.type.name for argument in arguments) or "no argument"
    return InputError(f"applies {name} to the wrong type: {names}; {_TYPE_HINT}")


def _build_function_error(name: str, known_names: list[str]) -> InputError:
    hint = _get_name_hint(name, known_names)
    return InputError(f"calls {truncate_text(name)}, which is not available; {hint}")


def _get_name_hint(name: str, known_names: Iterable[str]) -> str:
    return suggest_name(name, known_names) or f"use {', '.join(known_names)}"
