"""Follows typed ledger decisions from the client to `subscribe`, `tail` and `send --wait`."""

from dataclasses import replace

from orderlane import streams
from orderlane.streams import Adjust, Amend, Charge, Line, PayIn, Payout, PayoutFailed, Submit
from tests.support.command_line import format_json_lines, parse_stdout_lines, run_cli_commands
from tests.support.decisions import HAPPY_PATH, build_decision, build_decisions, set_courier
from tests.support.subscribers import consume_all_outcomes

LANE = {"lane": "mitte"}
ORDER = {"order_id": "o", **LANE}
MERCHANT = {"merchant_id": "m", "currency": "EUR", **LANE}
COMMISSION = Charge("commission", "merchant", "platform", rate_bps=2500)
DECISIONS = [
    set_courier(),
    Submit(
        operation_id="submit",
        order_id="o",
        customer_id="u",
        lines=[Line("ramen", 2, 1000, name="Ramen")],
        tip=100,
        charges=[COMMISSION],
        **MERCHANT,
    ),
    Amend(operation_id="amend", tip=0, **ORDER),
    *build_decisions(HAPPY_PATH[1:]),
    Adjust(operation_id="tip", charges=[Charge("late_tip", "customer", "courier", 70)], **ORDER),
    Payout(operation_id="historical", amount=500, historical=True, **MERCHANT),
    Payout(operation_id="payout", amount=1000, **MERCHANT),
    PayoutFailed(operation_id="failure", payout_id="payout", **LANE),
    PayIn(operation_id="pay-in", courier_id="c", currency="EUR", amount=5, **LANE),
]
EXPECTED_POSTINGS = {
    "submit": [("customer", "u", -2100), ("hold", None, 2100)],
    "amend": [("hold", None, -100), ("customer", "u", 100)],
    "tip": [("customer", "u", -70), ("courier", "c", 70)],
    "historical": [("merchant", "m", -500), ("payout", None, 500)],
    "payout": [("merchant", "m", -1000), ("payout", None, 1000)],
    "failure": [("payout", None, -1000), ("merchant", "m", 1000)],
    "pay-in": [("payout", None, -5), ("courier", "c", 5)],
}


def test_every_reader_receives_the_postings(ns, tmp_path):
    payout = build_decision("PAYOUT", None, operation_id="payout", amount=1000, **MERCHANT)
    with ns.run_worker_thread():
        with streams.Client(replace(ns.settings, home=tmp_path)) as client:
            outcomes = [receipt.outcome(90) for receipt in client.submit_all(DECISIONS)]
        table, json_result = run_cli_commands(
            ns,
            [("send", "-", "--wait"), ("send", "-", "--wait", "--json")],
            format_json_lines([payout]),
        )
    tail_text, tail_json = run_cli_commands(
        ns, [("tail", "--no-follow"), ("tail", "--no-follow", "--json")]
    )

    assert {outcome.status for outcome in outcomes} == {"applied"}
    postings = {
        outcome.operation_id: [(item.account, item.party, item.amount) for item in outcome.postings]
        for outcome in outcomes
    }
    assert {name: postings[name] for name in EXPECTED_POSTINGS} == EXPECTED_POSTINGS
    assert outcomes[1].lines == [Line("ramen", 2, 1000, "ramen", "Ramen")]
    assert [(charge.code, charge.amount) for charge in outcomes[1].charges] == [("commission", 500)]
    assert consume_all_outcomes(ns) == [
        outcome for outcome in outcomes if outcome.operation_id != "historical"
    ]
    assert table.stdout.splitlines()[1].split() == ["payout", "PAYOUT", "applied", "yes"]
    assert tail_text.stdout.count("  PAYOUT  applied") == 4
    [duplicate], tailed = parse_stdout_lines(json_result), parse_stdout_lines(tail_json)
    assert [duplicate["duplicate"], duplicate["amount"]] == [True, 1000]
    assert duplicate["posted_at"] == tailed[len(outcomes) - 3]["posted_at"] is not None
    for row in duplicate, *tailed:
        assert [tuple(item.values()) for item in row["postings"]] == postings[row["operation_id"]]
