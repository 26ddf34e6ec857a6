"""Tests the parsing of PostgreSQL URLs, including libpq's multi-host form."""

import pytest

from orderlane.schemas.errors import InputError
from orderlane.schemas.postgres.url import parse_postgres_url


def parse_options(text):
    url = parse_postgres_url(text, "it must")
    return url.get_dialect()().create_connect_args(url)[1]


@pytest.mark.parametrize(
    ("address", "host", "port", "role"),
    [
        ("a:5432,b:5433/db", "a,b", "5432,5433", "primary"),
        ("a,b:5433/db", "a,b", ",5433", "primary"),
        ("a,b/db", "a,b", ",", "primary"),
        ("[::1]:5432,[::2]:5433/db", "::1,::2", "5432,5433", "primary"),
        ("%2Frun%2Fpg:1,b:2/db", "/run/pg,b", "1,2", "primary"),
        ("/db?host=a,b&port=1,2", "a,b", "1,2", "primary"),
        ("/db?host=a:1&host=b:2", "a,b", "1,2", "primary"),
        ("a:1,b:2/db?target_session_attrs=standby", "a,b", "1,2", "standby"),
        ("a:1/db", "a", 1, None),
    ],
)
def test_hosts_and_ports_reach_the_driver(address, host, port, role):
    options = parse_options(f"postgresql://user:p,w%40d@{address}")

    assert (options["host"], options["port"]) == (host, port)
    assert (options["password"], options["dbname"]) == ("p,w@d", "db")
    assert options.get("target_session_attrs") == role


@pytest.mark.parametrize("address", ["a:1,/db", "a:x,b:2/db", "/db?host=a,b&port=1,2,3"])
def test_a_malformed_host_list_is_rejected_without_the_password(address):
    with pytest.raises(InputError) as exc_info:
        parse_options(f"postgresql://user:secret@{address}")

    assert "secret" not in str(exc_info.value)


@pytest.mark.parametrize("address", ["a:5432,b:5432/db", "a:5432/db", "[::1]:1,b/db", "a:1", "a"])
def test_an_unescaped_at_sign_in_the_query_string_is_rejected(address):
    with pytest.raises(InputError, match="%40") as exc_info:
        parse_options(f"postgresql://{address}?user=u&password=p@secret")

    assert "secret" not in str(exc_info.value)
    assert parse_options(f"postgresql://{address}?password=p%40secret")["password"] == "p@secret"


@pytest.mark.parametrize("password", ["a?b=c", "a/b?c=d", "12?x"])
def test_a_password_may_contain_a_question_mark(password):
    assert parse_options(f"postgresql://user:{password}@a:1,b:2/db")["password"] == password
