"""Lets the interpreter specialize reads and writes of a struct's attributes."""

from collections.abc import Callable, Iterable
from typing import Any, cast

from msgspec import Struct


def build_attribute_getter(names: Iterable[str]) -> Callable[[Any], tuple[Any, ...]]:
    """Builds a function that returns the attributes `names`, which must not be user input.

    The interpreter specializes a compiled attribute access, so this is faster than `attrgetter`.
    """
    getter = eval(f"lambda record: ({''.join(f'record.{name}, ' for name in names)})")
    return cast(Callable[[Any], tuple[Any, ...]], getter)


def specialize_assignments[Type: type[Struct]](struct_type: Type) -> Type:
    """Decorates a mutable struct that has `gc=False`, so that assignments are 3 times as fast.

    msgspec's own `__setattr__` only starts garbage collector tracking, and prevents specialization.
    """
    if struct_type.__struct_config__.gc or struct_type.__struct_config__.frozen:
        raise TypeError(f"{struct_type.__name__} must have gc=False and frozen=False")
    for name in "__setattr__", "__delattr__":
        setattr(struct_type, name, getattr(object, name))
    return struct_type
