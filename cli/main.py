"""Registers the `orderlane` commands and maps errors to exit statuses."""

import gc
import logging
import sys
from typing import Annotated
lazy from importlib.metadata import version

import typer

from ..schemas.errors import InputError, OrderlaneError
from ..streams.runtime.logs import is_json_log_format, log_to_stderr
from ..streams.runtime.signals import tune_garbage_collector
from .commands import (
    api,
    archive,
    audit,
    checkpoint,
    demo,
    erase,
    forward,
    lifecycles,
    local_stack,
    namespaces,
    payouts,
    producer,
    queries,
    recovery,
    service_groups,
    services,
    simulator,
    statement,
    trim,
)
from .options import with_settings
from .render import format_plain_text
from .stdio import replace_closed_streams

app = typer.Typer(
    help="Exactly-once order lifecycles on Kafka and PostgreSQL.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

for command in demo.demo, local_stack.up, local_stack.down:
    app.command()(command)
for settings_command in (
    *(namespaces.init, producer.send, services.process, queries.show, namespaces.status),
    *(queries.tail, producer.outbox, services.policies, simulator.simulate, services.console),
    *(audit.verify, audit.replay, audit.rebuild, queries.pending, recovery.resume),
    *(recovery.cleanup, queries.watermark, recovery.dead_letters, recovery.skip, recovery.adopt),
    *(payouts.payouts, statement.statement, api.serve, api.token, forward.forward),
    service_groups.services,
    erase.erase,
    checkpoint.checkpoint,
    trim.trim,
    archive.archive,
):
    app.command()(with_settings(settings_command))

lifecycle = typer.Typer(help="Check, show or draw a lifecycle.", no_args_is_help=True)
lifecycle.command()(lifecycles.check)
lifecycle.command()(with_settings(lifecycles.show))
lifecycle.command()(with_settings(lifecycles.diagram))
app.add_typer(lifecycle, name="lifecycle")


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(version("orderlane"))
        raise typer.Exit


_VERSION_OPTION = typer.Option(
    "--version", callback=_print_version, is_eager=True, help="Print the version."
)


@app.callback()
def _configure_logging(_: Annotated[bool, _VERSION_OPTION] = False) -> None:
    log_to_stderr(logging.INFO, has_timestamps=False)


def main() -> None:
    tune_garbage_collector()
    try:
        replace_closed_streams()
        app(prog_name="orderlane")
    except (OrderlaneError, OSError) as error:
        if is_json_log_format():
            logging.getLogger("orderlane").error("%s", error)
        else:
            for line in str(error).split("\n"):
                print(f"orderlane: {format_plain_text(line)}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
    finally:
        gc.freeze()  # Skips the garbage collector's scan of every loaded library at exit.
