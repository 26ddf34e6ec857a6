"""Exports Orderlane's commands as Python functions.

Each name is imported on first use, so that a producer never loads the database code.
"""

lazy from ..projector.queries.policy_view import CourierOrder, FreeCourier
lazy from ..schemas.errors import NonRetriableError, NotKnownYet
lazy from ..schemas.messages.builders import (
    Adjust,
    Allocate,
    Amend,
    Charge,
    Fulfilled,
    Line,
    PayIn,
    Payout,
    PayoutFailed,
    Refund,
    SetCourier,
    SetMerchant,
    Submit,
    Transition,
)
lazy from ..schemas.outcome import Outcome, Posting, Reason, Status
lazy from .admin.cleanup import cleanup
lazy from .admin.dead_letters import dead_letters
lazy from .admin.init import init
lazy from .admin.lifecycles import lifecycles
lazy from .admin.payouts import payouts
lazy from .admin.queries import balances, pending, show, watermark
lazy from .admin.rebuild import rebuild
lazy from .admin.replay import replay
lazy from .admin.reposition import adopt, skip
lazy from .admin.resume import resume
lazy from .admin.retention.archive import archive
lazy from .admin.retention.checkpoint import checkpoint
lazy from .admin.retention.erase import erase
lazy from .admin.retention.trim import trim
lazy from .admin.statement import statement
lazy from .admin.status import status
lazy from .admin.verify import verify
lazy from .api.server import serve
lazy from .api.tokens import token
lazy from .consumer.async_iteration import subscribe_async, tail_async
lazy from .consumer.subscription import subscribe
lazy from .consumer.tail import tail
lazy from .policies.app import Policies
lazy from .policies.matching import WaitingOrder
lazy from .processor.config_checks import weaknesses
lazy from .processor.supervisor import process
lazy from .producer.client import Client
lazy from .producer.outbox.inspection import Outbox
lazy from .producer.receipts import Receipt
lazy from .producer.send import send
lazy from .settings import Settings
lazy from .simulator.simulation import simulate
lazy from .sinks.failed_events import (
    discard_failed_events,
    list_failed_events,
    resend_failed_events,
)
lazy from .sinks.forwarder import forward

__all__ = [
    "Adjust",
    "Allocate",
    "Amend",
    "Charge",
    "Client",
    "CourierOrder",
    "FreeCourier",
    "Fulfilled",
    "Line",
    "NonRetriableError",
    "NotKnownYet",
    "Outbox",
    "Outcome",
    "PayIn",
    "Payout",
    "PayoutFailed",
    "Policies",
    "Posting",
    "Reason",
    "Receipt",
    "Refund",
    "SetCourier",
    "SetMerchant",
    "Settings",
    "Status",
    "Submit",
    "Transition",
    "WaitingOrder",
    "adopt",
    "archive",
    "balances",
    "checkpoint",
    "cleanup",
    "dead_letters",
    "discard_failed_events",
    "erase",
    "forward",
    "init",
    "lifecycles",
    "list_failed_events",
    "payouts",
    "pending",
    "process",
    "rebuild",
    "replay",
    "resend_failed_events",
    "resume",
    "send",
    "serve",
    "show",
    "simulate",
    "skip",
    "statement",
    "status",
    "subscribe",
    "subscribe_async",
    "tail",
    "tail_async",
    "token",
    "trim",
    "verify",
    "watermark",
    "weaknesses",
]
