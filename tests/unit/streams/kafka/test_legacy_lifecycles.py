"""A stub for producers of release 0.1 has that release's syntax and the real file's actions."""

import pytest

from orderlane.schemas.codecs.records import encode_control
from orderlane.schemas.lifecycle.catalog import Catalog
from orderlane.schemas.lifecycle.parser import SHIPPED_LIFECYCLES, read_shipped_lifecycle
from orderlane.schemas.lifecycle.release_syntax import uses_new_syntax
from orderlane.schemas.messages.control import Configuration
from orderlane.streams.kafka.legacy_lifecycles import to_legacy_file
from tests.support.fuzz.record_checks import decode_fuzz_record
from tests.support.fuzz.records import Record


def describe_actions(file):
    catalog = Catalog([file])
    schemas = catalog.action_schemas_by_name.items()
    return [*catalog.lifecycles], {
        name: (schema.is_root, schema.required) for name, schema in schemas
    }


@pytest.mark.parametrize("name", SHIPPED_LIFECYCLES)
def test_a_stub_has_the_same_actions_and_required_fields(name):
    file = read_shipped_lifecycle(name)

    stub = to_legacy_file(file)

    assert uses_new_syntax(file) and not uses_new_syntax(stub)
    assert describe_actions(stub) == describe_actions(file)
    assert to_legacy_file(stub) == stub


@pytest.mark.parametrize("name", SHIPPED_LIFECYCLES)
def test_rules_version_1_accepts_only_the_syntax_of_release_0_1(name):
    file = read_shipped_lifecycle(name)

    real_entry, stub_entry = (
        decode_fuzz_record(Record(encode_control(Configuration(1, (text,), 1))), rules_version=1)
        for text in (file, to_legacy_file(file))
    )

    assert real_entry.reason == "invalid_configuration"
    assert stub_entry.record.lifecycles == (to_legacy_file(file),)
