"""Options shared by several commands, the confirmation prompt, and the parsers of times."""

import re
import sys
from collections.abc import Callable
from datetime import datetime, timedelta
from functools import wraps
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any

from typer import Option, confirm

from ..schemas.codecs.json_decision import read_time
from ..schemas.errors import InputError, OrderlaneError
from ..schemas.messages.validation import check_time
from ..schemas.times import to_datetime
from ..streams.settings import Settings

_SECONDS_PER_UNIT = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_TIMEOUT_HELP = "Timeout in seconds. Default: 30 s with no progress."
_REPLICAS_HELP = "Replicas of new topics. Default: 3. [ORDERLANE_REPLICAS]"

Json = Annotated[bool, Option("--json", help="Print JSON.")]
Tenant = Annotated[str | None, Option(help="Only this tenant.")]
Lane = Annotated[str | None, Option(help="Only this lane.")]
RequiredTenant = Annotated[str, Option(help="The tenant of the orders.")]
Timeout = Annotated[float | None, Option(min=0, metavar="S", help=_TIMEOUT_HELP)]
TimeZone = Annotated[str, Option(metavar="ZONE", help="The dates' time zone, such as Asia/Tokyo.")]
Yes = Annotated[bool, Option("--yes", help="Skip the confirmation prompt.")]
Home = Annotated[Path | None, Option(help="Local stack directory. [ORDERLANE_HOME]")]

_SETTING_OPTIONS = {
    "kafka": Annotated[str | None, Option(help="Bootstrap servers. [ORDERLANE_KAFKA]")],
    "kafka_config": Annotated[
        Path | None, Option(help="A properties file, for TLS and SASL. [ORDERLANE_KAFKA_CONFIG]")
    ],
    "schema_registry": Annotated[
        str | None, Option(help="Schema registry URL. [ORDERLANE_SCHEMA_REGISTRY]")
    ],
    "database": Annotated[str | None, Option(help="PostgreSQL URL. [ORDERLANE_DATABASE]")],
    "namespace": Annotated[str | None, Option(help="Default: orderlane. [ORDERLANE_NAMESPACE]")],
    "home": Home,
}
_TOPIC_CREATING_COMMANDS = ("init", "adopt")
_TOPIC_OPTIONS = {"replicas": Annotated[int | None, Option(metavar="N", help=_REPLICAS_HELP)]}


def with_settings(command: Callable[..., None]) -> Callable[..., None]:
    """Replaces the first parameter of `command`, `settings`, with one flag per setting."""
    creates_topics = command.__name__ in _TOPIC_CREATING_COMMANDS
    options = _SETTING_OPTIONS | _TOPIC_OPTIONS if creates_topics else _SETTING_OPTIONS

    @wraps(command)
    def run_command(**values: Any) -> None:
        command(Settings(**{name: values.pop(name) for name in options}), **values)

    parameters = list(signature(command).parameters.values())[1:]
    for name, annotation in options.items():
        flag = Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
        parameters.append(flag)
    run_command.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run_command


def require_confirmation(yes: bool, plan: str = "") -> bool:
    """Prints `plan` and prompts, unless `yes` is set. Returns True, or raises if not confirmed."""
    if plan:
        print(plan, file=sys.stderr)
    if yes:
        return True
    problem = "the command was not confirmed and made no change"
    if not sys.stdin.isatty():
        raise OrderlaneError(f"{problem}: standard input is not a terminal; pass --yes")
    if not confirm("Continue?", err=True):
        raise OrderlaneError(problem)
    return True


def parse_time(option: str, text: str) -> datetime:
    micros = read_time(option, text)
    check_time(option, micros)
    return to_datetime(micros)


def parse_duration(option: str, text: str) -> timedelta:
    part_pattern = r"(\d{1,6}(?:\.\d+)?)\s*([smhd])\s*"
    if not re.fullmatch(f"(?:{part_pattern}){{1,4}}", text.strip().lower()):
        examples = "90s, 45m, 2h, 1h30m or 7d"
        raise InputError(f"{option} is {text!r}; expected a duration such as {examples}")
    parts = re.findall(part_pattern, text.lower())
    return timedelta(seconds=sum(float(amount) * _SECONDS_PER_UNIT[unit] for amount, unit in parts))
