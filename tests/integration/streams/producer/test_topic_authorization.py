"""A topic that the broker's ACLs deny is reported as denied, not as missing."""

import pytest
from confluent_kafka.admin import (
    AclBinding,
    AclOperation,
    AclPermissionType,
    ResourcePatternType,
    ResourceType,
)

from orderlane.compose.stack import LocalStack
from orderlane.schemas.errors import AccessError
from tests.support.decisions import build_decision
from tests.support.deployment import Deployment, wait_until
from tests.support.subscribers import consume_all_outcomes

pytestmark = pytest.mark.single_server

AUTHORIZER_PROPERTIES = {
    "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
    "allow.everyone.if.no.acl.found": "true",
}


def deny_topic(ns, topic):
    resource = ResourceType.TOPIC, topic, ResourcePatternType.LITERAL
    acl = AclBinding(*resource, "User:ANONYMOUS", "*", AclOperation.ALL, AclPermissionType.DENY)
    ns.cluster.admin.create_acls([acl])[acl].result()
    wait_until(
        lambda: "AUTHORIZATION" in str(ns.cluster.admin.list_topics(topic).topics[topic].error)
    )


@pytest.mark.slow
def test_send_and_subscribe_report_the_unauthorized_topic(tmp_path):
    stack = LocalStack(tmp_path / "home", kafka_properties=AUTHORIZER_PROPERTIES)
    try:
        with Deployment(stack) as ns:
            ns.init()
            for name in "lifecycles", "subscribers":
                deny_topic(ns, f"{ns.name}.{name}")

            with pytest.raises(AccessError, match=f"denies access to topic {ns.name}.lifecycles"):
                ns.send([build_decision("F-SUBMIT")])
            with pytest.raises(AccessError, match=f"denies access to topic {ns.name}.subscribers"):
                consume_all_outcomes(ns)
    finally:
        stack.down()
