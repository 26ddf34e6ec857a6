"""Maps an invalid parameter value, which a shared query detects, to a response."""

from collections.abc import Iterator
from contextlib import contextmanager

from ....schemas.errors import ArchivedError, InputError
from ..problems import Problem, terminate_sentence


@contextmanager
def translate_input_errors() -> Iterator[None]:
    """The caller sees the block's `InputError`, so it must quote no row hidden from the caller."""
    try:
        yield
    except ArchivedError as error:
        message = str(error)
        detail = terminate_sentence(message[0].upper() + message[1:])
        raise Problem(410, "period_archived", detail) from None
    except InputError as error:
        raise Problem(400, "malformed", terminate_sentence(f"The parameter {error}")) from None
