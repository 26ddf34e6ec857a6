"""One line of the console's health banner."""

from typing import NamedTuple

OK, WARNING, ERROR = "ok", "warning", "error"


class HealthMessage(NamedTuple):
    level: str
    text: str
    command: tuple[str, ...] = ()
    """The name and the arguments of the `orderlane` command that follows `text`."""
    link: str | None = None
    link_text: str = "Show causes and fixes"
