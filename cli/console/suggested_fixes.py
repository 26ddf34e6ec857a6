"""Suggests the commands that resolve a pending operation or a dead letter."""

import shlex
from typing import NamedTuple

from ...projector.queries.dead_letters import DeadLetterId, DeadLetterRow
from ...projector.queries.reports import Row
from ...schemas.codecs.framing import AVRO_MARKER
from ...schemas.outcome import WAITING
from ...streams.admin.dead_letter_standing import ANSWERED, CONFLICTING, NEEDS_UPGRADE, RESENDABLE
from ...streams.settings import DEFAULT_NAMESPACE
from ..invisible_text import escape_invisible

_DISMISS_ADVICE = {
    ANSWERED: "The operation now has an outcome, so only the warning is left. Dismiss it.",
    CONFLICTING: (
        "The operation id was used with different content. If this decision is still needed, "
        "send it with a new operation id. Then dismiss the dead letter."
    ),
}
_REGISTRY_REASONS = ("unknown_schema", "unknown_encoding", "wrong_partition", "outcome_version")
"""The reasons that a valid decision in a schema registry's framing can get."""


class SuggestedFix(NamedTuple):
    advice: str
    commands: tuple[str, ...]


def suggest_pending_fix(namespace: str, pending: Row, has_complete_logs: bool) -> SuggestedFix:
    lane_flags = [f"--tenant={pending['tenant']}", f"--lane={pending['lane']}"]
    if pending["status"] == WAITING:
        advice = "No action is needed: the wait ends on a matching order state or on timeout."
        show_command = format_command(namespace, "show", *lane_flags, "--", pending["order_id"])
        return SuggestedFix(advice, (show_command,))
    if pending["error_class"] is None:
        advice = "This operation runs after the earlier parked operation is resumed."
        return SuggestedFix(advice, (format_command(namespace, "pending", *lane_flags),))
    resume_command = format_command(namespace, "resume", *lane_flags, "--", pending["operation_id"])
    if pending["error_class"] == "internal":
        return SuggestedFix("Deploy a release that fixes the bug, then resume.", (resume_command,))
    advice, flags = "Repair the order's rows, then resume the operation.", ["--repair"]
    if not has_complete_logs:
        advice += (
            " The logs are incomplete, so replace LOCATION with that of a checkpoint. It must be "
            "later than any skip or adopt."
        )
        flags.append("--from=LOCATION")
    repair_command = format_command(namespace, "rebuild", *flags)
    return SuggestedFix(advice, (repair_command, resume_command))


def suggest_dead_letter_fixes(
    namespace: str, row: DeadLetterRow, standing: str | None
) -> list[SuggestedFix]:
    """Returns the alternatives for one dead letter. `standing` is None if it was not decoded."""

    def format_letter_command(*flags: str) -> str:
        return format_command(namespace, "dead-letters", *flags, str(DeadLetterId.from_row(row)))

    if row.dismissed_at is not None:
        return []
    resend_command, dismiss_command = map(format_letter_command, ("--resend", "--dismiss"))
    if advice := _DISMISS_ADVICE.get(standing or ""):
        return [SuggestedFix(advice, (dismiss_command,))]
    if standing == RESENDABLE:
        advice = (
            "Resend the decision to its lane's partition, which also dismisses the dead letter."
        )
        fix = SuggestedFix(advice, (resend_command,))
    elif standing == NEEDS_UPGRADE:
        advice = "Upgrade every reader of outcomes, raise the outcome version, then resend."
        init_command = format_command(namespace, "init", "--outcome-version=2")
        fix = SuggestedFix(advice, (init_command, resend_command))
    elif standing is None:
        advice = "The value is too large to decode in this list. Check whether it can be resent."
        fix = SuggestedFix(advice, (format_letter_command(),))
    elif _may_need_registry(row):
        advice = (
            "The console cannot decode the value. If it has a registered schema, set "
            "ORDERLANE_SCHEMA_REGISTRY, and check whether it can be resent."
        )
        fix = SuggestedFix(advice, (format_letter_command(),))
    else:
        advice = "The record cannot be resent. Fix its producer, then dismiss the dead letter."
        return [SuggestedFix(advice, (dismiss_command,))]
    return [fix, SuggestedFix("Or dismiss the dead letter without resending.", (dismiss_command,))]


def _may_need_registry(row: DeadLetterRow) -> bool:
    value = row.value or b""
    if row.is_json or value.startswith(AVRO_MARKER) or row.reason not in _REGISTRY_REASONS:
        return False
    # A schema id in a header is not stored, but the processor then mentions the framing.
    is_framed = value.startswith((b"\0", b"\1")) or "Confluent" in row.detail
    return is_framed or row.reason != "unknown_encoding"


def format_command(namespace: str, name: str, *arguments: str) -> str:
    namespace_flags = [] if namespace == DEFAULT_NAMESPACE else [f"--namespace={namespace}"]
    return " ".join(map(_quote_argument, ["orderlane", name, *namespace_flags, *arguments]))


def _quote_argument(argument: str) -> str:
    """Quotes `argument` for the shell, with invisible characters as `$'...'` octal escapes."""
    # The page would alter any character that `escape_invisible` escapes.
    if escape_invisible(argument) == argument and argument.isprintable():
        return shlex.quote(argument)
    return f"$'{''.join(map(_escape_character, argument))}'"


def _escape_character(character: str) -> str:
    if escape_invisible(character) == character and character not in "'\\!":
        return character
    return "".join(f"\\{byte:03o}" for byte in character.encode())
