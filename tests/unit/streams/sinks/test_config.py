"""Checks that a sinks file is read as editors save it, and that each mistake is named."""

from datetime import UTC, datetime

import pytest

from orderlane.schemas.errors import InputError
from orderlane.streams.sinks.config import parse_sinks, read_sinks

SINK = '[sinks.a]\nstart = "latest"\n'
WEBHOOK = f'{SINK}url = "https://example.com/"\nsecret_env = "KEY"\n'
TOPIC = f'{SINK}topic = "orders.events"\n'


def test_file_with_bom_and_crlf_is_read(tmp_path):
    path = tmp_path / "sinks.toml"
    text = f'{WEBHOOK}tenant = "t"\nmerchant = "café"\naction = ["F-READY", "REFUND"]\n'
    path.write_text(text, encoding="utf-8-sig", newline="\r\n")
    sink = read_sinks(path)["a"]
    assert (sink.merchant, sink.action) == (("café",), ("F-READY", "REFUND"))
    assert sink.has_merchant_view


def test_unreadable_file_and_unknown_sink_are_rejected(tmp_path):
    path = tmp_path / "sinks.toml"
    with pytest.raises(InputError, match=r"cannot read file .* No such file"):
        read_sinks(path)
    path.write_text(TOPIC, encoding="utf-16")
    with pytest.raises(InputError, match="save the file as UTF-8"):
        read_sinks(path)
    path.write_text(TOPIC)
    with pytest.raises(InputError, match="unknown sink 'b'; expected a"):
        read_sinks(path, ["b"])


@pytest.mark.parametrize("value", ["2027-01-04T13:00:00+01:00", '"2027-01-04T12:00:00Z"'])
def test_start_can_be_a_time(value):
    sinks = parse_sinks(TOPIC.replace('"latest"', value))
    assert sinks["a"].start == datetime(2027, 1, 4, 12, tzinfo=UTC)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no sink is defined"),
        ("[sinks.a", "invalid TOML"),
        (TOPIC.replace("sinks", "sink"), "unknown top-level key 'sink'; did you mean sinks?"),
        (TOPIC.replace("sinks.a", "sinks"), "write each sink as [sinks.NAME]"),
        (TOPIC.replace("[sinks.a]", "[[sinks.a]]"), "write each sink as [sinks.NAME]"),
        (TOPIC.replace("sinks.a", 'sinks."a b"'), "invalid sink name 'a b'"),
        (f'{TOPIC}merchants = "m"', "sinks.a: unknown key 'merchants'; did you mean merchant?"),
        (SINK, "exactly one of url"),
        (f'{WEBHOOK}topic = "t"', "exactly one of url"),
        (f"{TOPIC}timeout_seconds = 1", "timeout_seconds applies only to a sink with a url"),
        (TOPIC.replace('start = "latest"', ""), "start is missing"),
        (TOPIC.replace('"latest"', '"oldest"'), "start is 'oldest'"),
        (TOPIC.replace('"latest"', "2027-01-04T12:00:00"), "start"),
        (f'{SINK}url = "https://example.com/"', "missing required field `secret_env`"),
        (f'{TOPIC}merchant = "m"', "merchant needs exactly one tenant"),
        (f'{TOPIC}merchant = "m"\ntenant = ["a", "b"]', "merchant needs exactly one tenant"),
        (f'{TOPIC}merchant = 12\ntenant = "a"', "invalid merchant: Expected `str`, got `int`"),
        (f'{TOPIC}merchant = []\ntenant = "a"', "invalid merchant"),
        (f'{TOPIC}tenant = ""', "invalid tenant"),
        (f'{TOPIC}view = "merchant"', "needs a merchant filter"),
        (f'{TOPIC}action = "refund"', "write ['REFUND']"),
        (f'{TOPIC}state = "ready, Settled"', "write ['ready', 'settled']"),
        (f"{TOPIC}retention_days = inf", "invalid retention_days"),
        (f"{TOPIC}retention_days = -1", "invalid retention_days"),
        (f"{WEBHOOK}timeout_seconds = 300", "invalid timeout_seconds"),
        (f"{WEBHOOK}set_aside_seconds = nan", "invalid set_aside_seconds"),
        (WEBHOOK.replace("https", "http"), "use https, or set allow_http = true"),
        (WEBHOOK.replace("https://", ""), "url is invalid"),
        (WEBHOOK.replace(".com", ".com:99999"), "url is invalid"),
        (TOPIC.replace("orders.events", "a b"), "invalid topic"),
        (TOPIC.replace("orders.events", "__consumer_offsets"), "invalid topic"),
        *(
            (TOPIC.replace("events", suffix), "reserved for the namespace orders")
            for suffix in ("decisions", "outcomes", "lifecycles", "subscribers", "failed-events")
        ),
    ],
)
def test_mistake_is_named(text, message):
    with pytest.raises(InputError) as raised:
        parse_sinks(text)
    assert message in str(raised.value)


def test_plain_http_needs_loopback_or_allow_http():
    text = WEBHOOK.replace("https", "http")
    assert parse_sinks(f"{text}allow_http = true")["a"].destination == "http://example.com"
    for host in "localhost", "127.0.0.1:80", "[::1]:8000":
        assert parse_sinks(text.replace("example.com", host))


def test_errors_and_destination_contain_no_credentials():
    text = WEBHOOK.replace("example.com/", "user:hunter2@example.com/hunter2?key=hunter2")
    assert parse_sinks(text)["a"].destination == "https://example.com"
    for old, new in ("https", "http"), ("https", "ftp"), (".com", ":x"), ("KEY", "whsec_hunter2"):
        with pytest.raises(InputError) as raised:
            parse_sinks(text.replace(old, new))
        assert "hunter2" not in str(raised.value)
