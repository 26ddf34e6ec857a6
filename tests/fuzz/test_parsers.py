"""Under resource limits, each input is rejected with a reason or matches the reference parser."""

import json
import subprocess
import sys

import pytest

_AVRO_ERRORS = {"truncated", "malformed", "trailing_bytes", "unknown_schema"}
# Results that each fuzzer must produce, to show that it generates valid and invalid inputs.
EXPECTED_RESULTS = {
    "json": {"read", "invalid", "malformed_json", "no_lane", "no_tenant"},
    "avro": {"read", "invalid", *_AVRO_ERRORS},
    "foreign": {"read", "invalid", *_AVRO_ERRORS},
    "directives": {"control", *_AVRO_ERRORS},
    "decision-files": {"read", "rejected", "semantic error"},
    "lifecycle-files": {"read", "rejected", "not TOML"},
    "configurations": {"control", "invalid_configuration", "truncated"},
}
# These targets are several times slower per input, so they get fewer inputs.
_COUNT_DIVISORS = {"foreign": 2, "lifecycle-files": 4, "configurations": 4}


def run_fuzzer(target, seed, count, root):
    arguments = target, seed, str(count // _COUNT_DIVISORS.get(target, 1))
    command = [sys.executable, "-m", "tests.support.fuzz.campaign", *arguments]
    child = subprocess.run(command, cwd=root, capture_output=True, text=True)

    assert child.returncode == 0, f"{' '.join(command)} crashed or hung:\n{child.stderr}"
    report = json.loads(child.stdout)
    print(*arguments, report["results"])
    assert report["failures"] == {}, " ".join(command)
    assert report["results"].keys() >= EXPECTED_RESULTS[target]


@pytest.mark.parametrize("target", EXPECTED_RESULTS)
def test_mutated_inputs_match_the_reference_in_a_short_run(target, seed, pytestconfig):
    run_fuzzer(target, seed, 600, pytestconfig.rootpath)


@pytest.mark.slow
@pytest.mark.timeout(0)  # The child has a per-input timeout, and FUZZ_COUNT is unbounded.
@pytest.mark.parametrize("target", EXPECTED_RESULTS)
def test_mutated_inputs_match_the_reference_in_a_long_run(target, seed, count, pytestconfig):
    run_fuzzer(target, f"{seed} long", count, pytestconfig.rootpath)
