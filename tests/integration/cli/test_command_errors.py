"""An expected error produces a message and an exit code, with no traceback and no password."""

import socket
import subprocess
import sys
import tomllib
from urllib.parse import urlsplit

import pytest

from tests.support.command_line import assert_command_fails, run_cli_commands
from tests.support.decisions import build_decision
from tests.support.deployment import ORDERLANE
from tests.support.manual import read_doc_page

DATABASE_COMMANDS = [("init",), ("process",), ("show", "o"), ("status",), ("verify",)]
KAFKA_COMMANDS = [("init",), ("send", "-"), ("process",), ("status",), ("verify", "--ready")]


@pytest.fixture
def closed_address():
    """Yields a bound, non-listening address: connections are refused and the port is reserved."""
    with socket.socket() as reserved_socket:
        reserved_socket.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{reserved_socket.getsockname()[1]}"


def run_with_redirection(redirection, *arguments, environment=None):
    command = ["sh", "-c", f'exec "$@" {redirection}', "sh", *ORDERLANE, *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("redirection", "arguments", "cause"),
    [
        ("<&-", ["send", "-"], "standard input is closed"),
        (">&-", ["tail", "--no-follow"], "standard output is closed"),
        ("<&- >&-", ["send", "-"], "standard output is closed"),
    ],
)
def test_closed_stream_is_reported_in_one_line(closed_address, redirection, arguments, cause):
    result = run_with_redirection(redirection, *arguments, "--kafka", closed_address)

    assert_command_fails(result, 2, cause)
    assert len(result.stderr.splitlines()) == 1


def test_prompt_with_closed_stdin_fails_without_side_effects(ns):
    ns.send_and_process([build_decision("F-SUBMIT", "o-1")])

    with ns.run_worker_thread():
        result = run_with_redirection(
            "<&-", "cleanup", "--tenant", "default", "--order", "o-1", environment=ns.environment
        )

    assert result.returncode == 2 and "Traceback" not in result.stderr, result
    assert "standard input is closed" in result.stderr.splitlines()[-1]
    assert ns.execute_sql("SELECT state FROM orders") == [("submitted",)]


def test_unused_standard_streams_may_be_closed(tmp_path):
    assert run_with_redirection("<&- >&- 2>&-", "down", "--home", tmp_path).returncode == 0


@pytest.mark.parametrize("module", ["typer", "orderlane.cli.commands.local_stack"])
def test_sigint_during_an_import_prints_one_line(tmp_path, module):
    entry_point = tomllib.loads(read_doc_page("pyproject.toml"))["project"]["scripts"]["orderlane"]
    program = f"""if True:
        import pkgutil, signal, sys
        class InterruptingFinder:
            def find_spec(self, name, *_):
                if name == {module!r}:
                    signal.raise_signal(signal.SIGINT)
        sys.meta_path.insert(0, InterruptingFinder())
        pkgutil.resolve_name({entry_point!r})()
    """
    command = [sys.executable, "-P", "-c", program, "down", "--home", tmp_path]

    result = subprocess.run(command, capture_output=True, text=True)

    assert (result.returncode, result.stderr) == (
        130,
        "orderlane: interrupted by SIGINT (Ctrl-C)\n",
    )


def test_ctrl_c_during_a_lazy_import_runs_the_cleanup_of_the_command(tmp_path):
    (tmp_path / "interrupting.py").write_text("import signal; signal.raise_signal(signal.SIGINT)")
    program = """if True:
        from orderlane.cli import entry, main
        @main.app.command("import-lazily")
        def import_lazily():
            try:
                import interrupting
            finally:
                print("cleaned up", flush=True)
        entry.main()
    """
    command = [sys.executable, "-c", program, "import-lazily"]

    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)

    assert (result.returncode, result.stdout) == (130, "cleaned up\n")
    assert "Traceback" not in result.stderr


def test_unreachable_database_error_includes_the_port(empty_ns, closed_address):
    url = f"postgresql://orderlane:hunter2@{closed_address}/orders"

    for result in run_cli_commands(
        empty_ns, [(*command, "--database", url) for command in DATABASE_COMMANDS]
    ):
        assert_command_fails(result, 1, "PostgreSQL", closed_address.partition(":")[2])
        assert "hunter2" not in result.stderr


@pytest.mark.slow
def test_unreachable_broker_error_includes_the_address(ns, closed_address):
    for result in run_cli_commands(
        ns, [(*command, "--kafka", closed_address) for command in KAFKA_COMMANDS]
    ):
        assert_command_fails(result, 1, "Kafka", closed_address)
        assert urlsplit(ns.settings.database).password not in result.stderr


@pytest.mark.single_server  # A given cluster may not require a password.
def test_authentication_error_omits_the_password(empty_ns):
    url = empty_ns.settings.database
    url = url.replace(urlsplit(url).password, "hunter2")

    for result in run_cli_commands(
        empty_ns, [(*command, "--database", url) for command in DATABASE_COMMANDS]
    ):
        assert_command_fails(result, 1, "password authentication failed")
        assert "hunter2" not in result.stderr


def test_invalid_argument_exits_with_2_and_is_reported(ns, closed_address, tmp_path):
    cases = {
        ("init", "--partitions", "0"): "partitions must be 1 to",
        ("init", "--namespace", "No Good"): "namespace",
        ("send", tmp_path / "missing.jsonl"): "missing.jsonl",
        ("send", "-", "--timeout", "soon"): "--timeout",
        ("process", "--partitions", "1-0"): "--partitions",
        ("process", "--partitions", "2"): "0 to 1",
        ("process", "--workers", "0"): "workers",
        ("verify", "--tenant", "nobody"): "nobody",
        ("status", "--database", f"postgresql://me:x@hunter2@{closed_address}/orders"): "%40",
    }

    for result, expected_text in zip(run_cli_commands(ns, cases), cases.values(), strict=True):
        assert_command_fails(result, 2, expected_text)
        assert "hunter2" not in result.stderr
