"""Loads a user's function by its `MODULE:FUNCTION` name."""

import pkgutil
import re
import sys
from collections.abc import Callable, Iterable
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from ...schemas.errors import InputError


def load_function(name: str, option: str, directories: Iterable[Path] = ()) -> Callable[..., Any]:
    """Imports `name` from `sys.path`, or else from `directories` or the working directory.

    Raises `InputError` naming `option`, the flag or property that holds the name.
    """
    if ".py:" in name:
        raise InputError(f"{option} value {name} names a file; remove .py, as in MODULE:FUNCTION")
    package = re.split("[.:]", name)[0]
    try:
        # The caller may be a user's service, so add only directories that contain `package`.
        for directory in map(str, (*directories, Path.cwd())):
            if directory not in sys.path and PathFinder.find_spec(package, [directory]):
                sys.path.append(directory)
        function: object = pkgutil.resolve_name(name)
    except Exception as error:  # The user's module can raise any exception on import.
        raise InputError(f"{option} cannot load {name}: {error}") from error
    if not callable(function):
        raise InputError(f"{option} value {name} is not callable; expected MODULE:FUNCTION")
    return function
