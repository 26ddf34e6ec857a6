"""The Kafka ACLs that `trim` needs, on a broker with an authorizer."""

from datetime import timedelta

import pytest
from confluent_kafka.admin import AclOperation, ResourcePatternType

from orderlane import streams
from orderlane.schemas.errors import AccessError
from tests.docs.test_acls import create_principal, grant_group_access, servers  # noqa: F401
from tests.support.subscribers import build_submit_decisions, consume_all_outcomes
from tests.support.trimming import read_start_offsets, take_checkpoints

pytestmark = pytest.mark.slow

USER = "console"


def test_trim_refuses_until_it_may_describe_the_groups_and_delete_records(ns, tmp_path):
    ns.send_and_process(build_submit_decisions(1))
    consume_all_outcomes(ns)
    take_checkpoints(ns, location := tmp_path / "checkpoints")
    operations = {
        f"{ns.name}.decisions": ["Read", "Write"],
        f"{ns.name}.outcomes": ["Read"],
        f"{ns.name}.lifecycles": ["Read", "Write", "Create"],
        f"{ns.name}.subscribers": ["Read"],
    }
    settings = create_principal(ns, tmp_path, USER, operations, {})

    def run_trim():
        streams.trim(location, keep=timedelta(0), confirm=bool, settings=settings)

    with ns.run_worker_thread():
        with pytest.raises(AccessError, match="denies access to group"):
            run_trim()
        grant_group_access(
            ns, USER, f"{ns.name}.", ResourcePatternType.PREFIXED, AclOperation.DESCRIBE
        )
        with pytest.raises(AccessError, match="grant this principal Delete"):
            run_trim()
        assert read_start_offsets(ns) == [{0: 0, 1: 0}] * 2
        delete_operations = {topic: ["Delete"] for topic in ns.cluster.topic_names}
        create_principal(ns, tmp_path, USER, delete_operations, {})
        run_trim()

    assert read_start_offsets(ns) == [{0: 2, 1: 2}] * 2
