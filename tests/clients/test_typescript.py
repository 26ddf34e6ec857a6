"""A client that is generated from the live OpenAPI document type-checks and works."""

from pathlib import Path

from tests.support.node import create_node_project, fetch_node_modules, run_node_program

SUBJECTS = {"service": None, "merchant": "m", "courier": "c", "customer": "u"}


def test_generated_client_takes_an_order_from_checkout_to_payout(api, tmp_path):
    script = Path(__file__).with_name("delivery.ts")
    create_node_project(tmp_path, [script], ["typescript", "openapi-fetch", "@types/node"])
    # The generator has its own directory, because it depends on an older TypeScript.
    generator = fetch_node_modules("openapi-typescript") / ".bin/openapi-typescript"
    run_node_program(generator, f"{api.url}/openapi.json", "-o", "orderlane.d.ts", cwd=tmp_path)

    options = "--noEmit", "--strict", "--noUncheckedIndexedAccess", "--module", "nodenext"
    compiler = tmp_path / "node_modules/.bin/tsc"
    run_node_program(compiler, *options, "--types", "node", script.name, cwd=tmp_path)

    variables = {
        f"{role.upper()}_TOKEN": api.create_token(role, subject)
        for role, subject in SUBJECTS.items()
    }
    variables["ORDERLANE_URL"] = api.url
    run_node_program("node", script.name, variables=variables, cwd=tmp_path)

    payouts = [outcome for outcome in api.ns.read_outcomes() if outcome.action == "PAYOUT"]
    assert [(item.status, item.amount) for item in payouts] == [("applied", 2000), ("applied", 399)]
