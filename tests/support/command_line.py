"""Helpers shared by the CLI tests."""

import json
from concurrent.futures import ThreadPoolExecutor


def run_cli_commands(ns, commands, input=""):
    """Runs `commands` concurrently, since most of their time is startup or waiting."""
    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(lambda command: ns.run_command(*command, input=input), commands))


def format_json_lines(decisions):
    return "".join(json.dumps(decision) + "\n" for decision in decisions)


def parse_stdout_lines(result):
    return [json.loads(line) for line in result.stdout.splitlines()]


def assert_command_fails(result, exit_status, *expected_texts):
    assert (result.returncode, result.stdout) == (exit_status, ""), result
    assert "Traceback" not in result.stderr, result
    for expected_text in expected_texts:
        assert expected_text in result.stderr, result
