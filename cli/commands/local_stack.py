"""The `up` and `down` commands, which start and stop the local stack."""

import shlex

from ..options import Home, Json
from ..render import print_json
lazy from ...compose.stack import LocalStack


def up(home: Home = None, json: Json = False) -> None:
    """Start Kafka and PostgreSQL on this machine, and print `export` lines for them."""
    stack = LocalStack(home)
    addresses = stack.up()
    variables = {
        "ORDERLANE_HOME": str(stack.home),
        "ORDERLANE_KAFKA": addresses.kafka,
        "ORDERLANE_DATABASE": addresses.database,
    }
    if json:
        print_json([variables])
    else:
        for name, value in variables.items():
            print(f"export {name}={shlex.quote(value)}")


def down(home: Home = None) -> None:
    """Stop the local stack, and keep its data."""
    LocalStack(home).down()
