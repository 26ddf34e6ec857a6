"""Tests which commands the console suggests, and how they are quoted."""

import subprocess
from types import SimpleNamespace

import pytest

from orderlane.cli.console import suggested_fixes
from orderlane.cli.render import format_plain_text

LIST, RESEND, DISMISS = (
    f"orderlane dead-letters {flag}3:120" for flag in ("", "--resend ", "--dismiss ")
)


def get_commands(standing, **columns):
    position = {"kafka_partition": 3, "kafka_offset": 120, "generation": 0, "dismissed_at": None}
    content = {"reason": "unknown_encoding", "value": b"noise", "detail": "", "is_json": False}
    row = SimpleNamespace(position | content | columns)
    fixes = suggested_fixes.suggest_dead_letter_fixes("orderlane", row, standing)
    return [command for fix in fixes for command in fix.commands]


@pytest.mark.parametrize(
    ("standing", "columns", "expected_commands"),
    [
        ("resendable", {}, [RESEND, DISMISS]),
        ("resendable", {"generation": 2}, [f"{RESEND}:2", f"{DISMISS}:2"]),
        ("resendable", {"dismissed_at": 0}, []),
        ("needs_upgrade", {}, ["orderlane init --outcome-version=2", RESEND, DISMISS]),
        ("answered", {}, [DISMISS]),
        ("conflicting", {}, [DISMISS]),
        (None, {}, [LIST, DISMISS]),
        ("unreadable", {}, [DISMISS]),
        ("unreadable", {"reason": "null_value", "value": None}, [DISMISS]),
        ("unreadable", {"reason": "unknown_schema", "value": b"\xc3\x01" + bytes(9)}, [DISMISS]),
        ("unreadable", {"value": b"\1" + bytes(20)}, [LIST, DISMISS]),
        ("unreadable", {"detail": "The value may be in Confluent's framing."}, [LIST, DISMISS]),
        ("unreadable", {"reason": "wrong_partition"}, [LIST, DISMISS]),
    ],
)
def test_commands_follow_the_standing_and_name_one_letter(standing, columns, expected_commands):
    assert get_commands(standing, **columns) == expected_commands


def test_displayed_command_passes_ids_with_invisible_characters_unchanged():
    ids = ["a\u3164b", "a\ufe0f", "\u034f'!\\", "a\u202eb", "\U0001f469\u200d\U0001f373", "Zoë $x"]
    displayed_command = format_plain_text(suggested_fixes.format_command("orderlane", "show", *ids))
    script = f"""orderlane() {{ printf '%s\\n' "$@"; }}; {displayed_command}"""

    output = subprocess.check_output(["bash", "-c", script], encoding="utf-8")

    assert output.splitlines() == ["show", *ids]
