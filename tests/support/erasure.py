"""A customer whose data is in every kind of row, and a search for that data."""

import json
import re

from orderlane import streams
from orderlane.schemas.codecs.json_decision import parse_decision
from orderlane.schemas.codecs.records import encode_decision
from tests.support.checkpoints import read_planner_statistics
from tests.support.decisions import (
    HAPPY_PATH,
    build_charge,
    build_decision,
    build_decisions,
    find_lane_for_partition,
    set_courier,
)
from tests.support.fault_injection import dump_namespace_schema

LANES = find_lane_for_partition(0), find_lane_for_partition(1)
CUSTOMER, OTHER_CUSTOMER = "zqaliceid", "zqbobid"
EXPIRY = "2020-01-01T00:00:00Z"
TOKEN_SUFFIXES = {
    *("id", "payment", "attribute", "attributekey", "options", "metadata", "amendedoptions"),
    *("amendedattribute", "adjustment", "early", "rejected", "expired", "afterexpired", "invalid"),
    *("foreign", "avro", "json", "junk", "idless", "afterletter"),
}
"""Each personal value of the customer `zqNAMEid` is a unique token `zqNAME` + suffix."""


def build_customer_decisions(name):
    """Returns two finished orders, and each kind of rejected fact that has no finished order."""
    prefix, lane = f"zq{name}", LANES[0]

    def build_metadata(suffix):
        return {"metadata": {"note": prefix + suffix}}

    def build_lines(suffix):
        return [{"sku": "ramen", "quantity": 2, "unit_price": 1250, "options": prefix + suffix}]

    def build_step(action, order="done", **fields):
        return build_decision(action, f"{name}-{order}", fields.pop("lane", lane), **fields)

    owner = {"customer_id": f"{prefix}id"}
    terms = owner | {
        "payment_ref": f"{prefix}payment",
        "attributes": {f"{prefix}attributekey": f"{prefix}attribute"},
        "lines": build_lines("options"),
        "charges": [build_charge("wallet", "customer", 200)],
    }
    adjustment = [build_charge("customer", "courier", 50)]
    return [
        set_courier(lane=lane),
        build_step("F-READY", **build_metadata("early")),
        build_step("F-SUBMIT", **terms, **build_metadata("metadata")),
        build_step("AMEND", lines=build_lines("amendedoptions")),
        build_step("AMEND", attributes={"door": f"{prefix}amendedattribute"}),
        *build_decisions(HAPPY_PATH[1:], f"{name}-done", lane, **build_metadata("metadata")),
        build_step("ADJUST", charges=adjustment, payment_ref=f"{prefix}adjustment", **owner),
        build_step("F-READY", **build_metadata("rejected")),
        build_step("F-SUBMIT", "cancelled", lane=LANES[1], **terms),
        build_step("F-CANCEL-C", "cancelled", lane=LANES[1], actor="customer", **owner),
        build_step("F-SUBMIT", "late", expires_at=EXPIRY, **terms, **build_metadata("expired")),
        build_step("F-READY", "late", **build_metadata("afterexpired")),
        build_step("F-READY", "misrouted", **build_metadata("afterletter")),
        build_decision("F-SUBMIT", f"third-{name}", lane, customer_id="third"),
        build_decision("F-CANCEL-C", f"third-{name}", lane, **owner, **build_metadata("foreign")),
    ]


def send_customer_data(ns, name):
    """Sends the customer's decisions and 4 dead letters, most of them to the wrong partition."""
    prefix, lane = f"zq{name}", LANES[0]
    ns.send(build_customer_decisions(name))
    metadata = {"customer": f"{prefix}id", "note": f"{prefix}invalid"}
    invalid = build_decision("F-SUBMIT", f"{name}-invalid", lane, tip=-1, metadata=metadata)
    ns.produce(0, [json.dumps(invalid | {"customer_id": f"{prefix}id"}).encode()])
    avro, text = (
        build_decision("F-SUBMIT", f"{name}-misrouted", lane, customer_id=f"{prefix}id")
        | {"payment_ref": prefix + suffix}
        for suffix in ("avro", "json")
    )
    idless = build_decision("REFUND", f"{name}-done", lane, metadata={"note": f"{prefix}idless"})
    ns.produce(1, [encode_decision(parse_decision(avro))], key=f"{prefix}id")
    junk = f"customer_id={prefix}id&note={prefix}junk"
    ns.produce(1, [value.encode() for value in (json.dumps(text), json.dumps(idless), junk)])


def find_tokens(data, name):
    """Returns the suffixes of the customer's tokens that the bytes `data` have, also in hex."""
    tokens = {suffix: f"zq{name}{suffix}".encode() for suffix in TOKEN_SUFFIXES}
    return {
        suffix
        for suffix, token in tokens.items()
        if re.search(b"%b|%b" % (token, token.hex().encode()), data)
    }


def read_database_bytes(ns):
    """Returns a dump of the namespace, and the values in the planner's statistics."""
    return f"{dump_namespace_schema(ns)}{read_planner_statistics(ns)}".encode()


def erase_customer(ns, customer_id=CUSTOMER, **options):
    options = {"all_lanes": "lane" not in options, "confirm": lambda _: True, **options}
    return streams.erase("default", customer_id, settings=ns.settings, **options)
