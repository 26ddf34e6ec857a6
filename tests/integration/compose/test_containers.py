"""Checks the Dockerfile, compose.yaml and citus.yaml without a Docker engine."""

import json
import os
import re
import secrets
import shutil
import subprocess
import sys
import tomllib
from dataclasses import replace
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from orderlane.compose.kafka import Kafka
from orderlane.compose.packages import fetch_conda_environment
from orderlane.compose.ports import HOST, choose_ports
from orderlane.compose.postgres import POSTGRES_SPEC
from orderlane.streams import Settings
from orderlane.streams.kafka.cluster import Cluster
from tests.support.api import Api
from tests.support.decisions import build_decision
from tests.support.deployment import wait_until
from tests.support.manual import ROOT, read_doc_page

pytestmark = pytest.mark.single_server

SECRETS = {
    name: secrets.token_hex(16)
    for name in ("POSTGRES_PASSWORD", "ORDERLANE_CONSOLE_TOKEN", "ORDERLANE_API_SECRET")
}
ORDERLANE_SERVICES = "processor", "policies", "serve", "forward", "console"
DOCKERFILE = read_doc_page("compose/Dockerfile")


def run_compose_config(variables, file_names=("compose.yaml",)):
    """Runs `docker-compose config`, which parses the file and needs no engine."""
    program = next(fetch_conda_environment("docker-compose").glob("**/docker-compose"))
    files = [f"--file={ROOT / 'compose' / name}" for name in file_names]
    command = [program, *files, "--env-file", os.devnull, "config", "--format", "json"]
    return subprocess.run(command, env=variables, capture_output=True, text=True)


def load_project(variables, *file_names):
    result = run_compose_config(variables, file_names)
    assert (result.returncode, result.stderr) == (0, "")
    return json.loads(result.stdout)


def load_services(variables):
    return load_project(variables, "compose.yaml")["services"]


@pytest.fixture(scope="module")
def services():
    return load_services(SECRETS)


def substitute_all(arguments, replacements):
    pattern = "|".join(map(re.escape, replacements))
    return [
        re.sub(pattern, lambda match: str(replacements[match[0]]), argument)
        for argument in arguments
    ]


def is_healthy(service, replacements):
    kind, program, *arguments = service["healthcheck"]["test"]
    assert kind == "CMD"
    postgres_prefix = fetch_conda_environment(POSTGRES_SPEC)
    path = f"{Path(sys.executable).parent}:{postgres_prefix / 'bin'}:{os.defpath}"
    command = [shutil.which(program, path=path), *substitute_all(arguments, replacements)]
    return subprocess.run(command, capture_output=True).returncode == 0


@pytest.mark.parametrize("name", SECRETS)
def test_no_secret_has_a_default(name):
    result = run_compose_config(SECRETS | {name: ""})
    assert result.returncode != 0 and name in result.stderr


def test_secrets_come_only_from_the_environment(services):
    settings = [
        variable for service in services.values() for variable in service["environment"].items()
    ]
    assert {value for name, value in settings if re.search("PASSWORD|TOKEN|SECRET", name)} == {
        *SECRETS.values()
    }
    assert urlsplit(services["init"]["environment"]["ORDERLANE_DATABASE"]).password is None
    assert [
        name
        for name, service in services.items()
        if "ORDERLANE_API_SECRET" in service["environment"]
    ] == ["serve"]
    assert "PGPASSWORD" not in services["forward"]["environment"]


def test_the_services_log_json(services):
    formats = {services[name]["environment"]["ORDERLANE_LOG_FORMAT"] for name in ORDERLANE_SERVICES}
    assert formats == {"json"}


def test_ports_bind_to_loopback_and_processors_can_scale(services):
    published_ports = {
        name: [port["host_ip"] for port in service["ports"]]
        for name, service in services.items()
        if "ports" in service
    }
    assert published_ports == {
        name: ["127.0.0.1"] for name in ("kafka", "postgres", "serve", "console")
    }
    assert not any(
        {"network_mode", "container_name"} & set(service) for service in services.values()
    )
    assert load_services(SECRETS | {"PROCESSORS": "5"})["processor"]["deploy"]["replicas"] == 5


def test_both_servers_keep_their_data_in_volumes(services):
    data_directories = {"kafka": services["kafka"]["environment"]["KAFKA_LOG_DIRS"]}
    for name, directory in (data_directories | {"postgres": "/var/lib/postgresql"}).items():
        assert [(volume["type"], volume["target"]) for volume in services[name]["volumes"]] == [
            ("volume", directory)
        ]


def test_the_default_outbox_is_on_a_volume_in_the_image_and_in_every_service(services):
    final_stage = DOCKERFILE.rpartition("FROM ")[2]
    [home] = re.findall(r"^ENV ORDERLANE_HOME=(\S+)", final_stage, re.MULTILINE)
    # Docker may discard changes, such as a new owner, that a later build step makes to a volume.
    assert final_stage.index("chown") < final_stage.index(f"\nVOLUME {home}\n")
    assert Settings(home=Path(home)).get_outbox_url() == f"sqlite:///{home}/outbox.sqlite"
    for name in "init", *ORDERLANE_SERVICES:
        volumes = [
            (volume["type"], volume["source"], volume["target"])
            for volume in services[name]["volumes"]
        ]
        assert volumes == [("volume", "outbox", home)]


def test_the_only_broker_syncs_each_record(services):
    assert services["kafka"]["environment"]["KAFKA_LOG_FLUSH_INTERVAL_MESSAGES"] == "1"


def test_init_accepts_one_replica(services):
    assert services["init"]["environment"]["ORDERLANE_REPLICAS"] == "1"


def test_init_runs_once_after_the_servers_and_before_the_services(services):
    def get_dependencies(name):
        return {
            other: dependency["condition"]
            for other, dependency in services[name]["depends_on"].items()
        }

    assert get_dependencies("init") == dict.fromkeys(("kafka", "postgres"), "service_healthy")
    assert all(
        get_dependencies(name) == {"init": "service_completed_successfully"}
        for name in ORDERLANE_SERVICES
    )
    for name, service in services.items():
        assert ("healthcheck" in service) == (service["restart"] != "no") == (name != "init")


def test_images_have_a_version_tag_and_no_registry_host(services):
    images = [service["image"] for service in services.values() if "image" in service]
    images += re.findall(r"^FROM (\S+)", DOCKERFILE, re.MULTILINE)
    assert len(images) == 4
    assert all(re.fullmatch(r"(apache/)?[a-z]+:\d[-.\w]*", image) for image in images)


def test_the_image_has_every_package_and_does_not_run_as_root(services):
    for name in "init", *ORDERLANE_SERVICES:
        assert services[name]["build"] == {"context": str(ROOT), "dockerfile": "compose/Dockerfile"}
        assert "user" not in services[name]
    assert int(re.findall(r"^USER (.*)", DOCKERFILE.rpartition("FROM ")[2], re.MULTILINE)[-1]) > 0
    project = tomllib.loads(read_doc_page("pyproject.toml"))
    required_paths = {name.split(".")[1] for name in project["tool"]["setuptools"]["packages"]}
    required_paths |= {"pyproject.toml", project["project"]["readme"]}
    assert {"*", "**/.env", *(f"!{name}" for name in required_paths)} <= {
        *read_doc_page(".dockerignore").split()
    }


@pytest.fixture(scope="module")
def citus_project():
    return load_project({"POSTGRES_PASSWORD": SECRETS["POSTGRES_PASSWORD"]}, "citus.yaml")


def test_citus_nodes_are_private_persistent_and_can_move_shards(citus_project):
    nodes = citus_project["services"].values()
    for node in nodes:
        assert re.fullmatch(r"citusdata/citus:\d+\.\d+\.\d+", node["image"])
        assert {"--wal_level=logical", "--citus.enable_statistics_collection=off"} <= {
            *node["command"]
        }
        assert [port["host_ip"] for port in node["ports"]] == ["127.0.0.1"]
        assert [volume["target"] for volume in node["volumes"]] == ["/var/lib/postgresql"]
        passwords = {node["environment"][name] for name in ("POSTGRES_PASSWORD", "PGPASSWORD")}
        assert passwords == {SECRETS["POSTGRES_PASSWORD"]}
    assert len({node["volumes"][0]["source"] for node in nodes}) == 3
    result = run_compose_config({}, ["citus.yaml"])
    assert result.returncode != 0 and "POSTGRES_PASSWORD" in result.stderr


def test_citus_workers_are_added_with_the_port_that_the_host_sees(citus_project):
    workers = dict(citus_project["services"])
    coordinator = workers.pop("postgres")
    [mount] = coordinator["configs"]
    script = citus_project["configs"][mount["source"]]["content"]
    added_ports = dict(re.findall(r"citus_add_node\('(.*)', (\d+)\)", script))
    assert added_ports.keys() == workers.keys() == coordinator["depends_on"].keys()
    for name, worker in workers.items():
        [port] = worker["ports"]
        ports = {worker["environment"]["PGPORT"], port["published"], str(port["target"])}
        assert ports == {added_ports[name]}
        assert coordinator["depends_on"][name]["condition"] == "service_healthy"


def test_citus_replaces_only_the_database_of_compose_yaml(services, citus_project):
    merged_services = load_project(SECRETS, "compose.yaml", "citus.yaml")["services"]
    assert merged_services == services | citus_project["services"]


@pytest.mark.slow
def test_the_services_commands_apply_an_order_and_pass_their_health_checks(empty_ns, tmp_path):
    ns, database = empty_ns, urlsplit(empty_ns.settings.database)
    services = load_services(SECRETS | {"POSTGRES_PASSWORD": database.password})
    [program] = json.loads(re.search("^ENTRYPOINT (.*)", DOCKERFILE, re.MULTILINE)[1])
    addresses = {"kafka:19092": ns.settings.kafka, "postgres:5432": f"{HOST}:{database.port}"}
    *free_ports, api_port, unused_port = choose_ports(
        tmp_path / "ports", len(ORDERLANE_SERVICES) + 2
    )
    [sinks_mount] = services["forward"]["configs"]
    sinks_file = json.loads(run_compose_config(SECRETS).stdout)["configs"][sinks_mount["source"]][
        "file"
    ]
    sinks_topic = tomllib.loads(Path(sinks_file).read_text())["sinks"]["warehouse"]["topic"]
    shared_replacements = {"0.0.0.0": HOST, "8640": api_port, sinks_mount["target"]: sinks_file}
    ports = {
        name: shared_replacements | {"9464": port, "8642": port}
        for name, port in zip(ORDERLANE_SERVICES, free_ports, strict=True)
    }

    def start_service(name):
        variables = services[name]["environment"]
        environment = dict(
            zip(variables, substitute_all(variables.values(), addresses), strict=True)
        )
        return ns.start_process(
            *substitute_all(services[name]["command"], ports.get(name, addresses)),
            program=[Path(sys.executable).with_name(program)],
            env=environment | {"ORDERLANE_NAMESPACE": ns.name},
        )

    assert is_healthy(services["kafka"], {"19092": ns.settings.kafka.split(":")[1]})
    assert is_healthy(services["postgres"], {"5432": database.port})
    unused_ports = dict.fromkeys(("19092", "5432", "9464", "8640", "8642"), unused_port)
    assert not any(
        is_healthy(services[name], unused_ports)
        for name in ("kafka", "postgres", *ORDERLANE_SERVICES)
    )
    assert start_service("init").wait(90) == 0
    children = [start_service(name) for name in ORDERLANE_SERVICES]

    def wait_while_running(condition):
        wait_until(lambda: any(process.poll() is not None for process in children) or condition())
        assert [process.poll() for process in children] == [None] * len(children)

    wait_while_running(lambda: is_healthy(services["serve"], ports["serve"]))
    api = Api(ns, f"http://{HOST}:{api_port}")
    with api.http:
        token = api.create_token(secret=SECRETS["ORDERLANE_API_SECRET"])
        assert api.submit(build_decision("F-SCH-CREATE"), token).status_code in (200, 202)
    # Activating this order requires both a policy and a processor.
    wait_while_running(lambda: ns.execute_sql("SELECT state FROM orders") == [("submitted",)])
    topic = wait_until(lambda: ns.cluster.find_topic(sinks_topic))
    wait_while_running(
        lambda: any(ns.cluster.get_end_offsets(sinks_topic, range(topic.partitions)).values())
    )
    wait_while_running(
        lambda: all(is_healthy(services[name], ports[name]) for name in ORDERLANE_SERVICES)
    )
    for child in children:
        child.terminate()
    assert [child.wait(90) for child in children] == [0] * len(children)


@pytest.mark.slow
def test_broker_with_compose_settings_serves_on_both_listeners(empty_ns, services, tmp_path):
    internal_port, external_port, controller_port = choose_ports(tmp_path / "ports", 3)
    replacements = {"//:": f"//{HOST}:", "//kafka:": f"//{HOST}:", "/var/lib/kafka/": ""}
    replacements |= {"19092": internal_port, "9092": external_port, "9093": controller_port}
    variables = services["kafka"]["environment"]

    class ComposeKafka(Kafka):
        def get_address(self, _):
            return f"{HOST}:{internal_port}"

        def write_config(self, config_file, _, data_directory):
            # Convert variables to properties as the Kafka image does.
            names = [name.removeprefix("KAFKA_").lower().replace("_", ".") for name in variables]
            properties = dict(
                zip(names, substitute_all(variables.values(), replacements), strict=True)
            )
            properties["log.dirs"] = data_directory.name
            config_file.write_text(
                "".join(f"{name}={value}\n" for name, value in properties.items())
            )

    broker, ns = ComposeKafka(tmp_path / "home", {}), empty_ns
    try:
        ns.settings = replace(ns.settings, kafka=broker.start())
        ns.cluster = Cluster(ns.settings)
        ns.init()
        with ns.run_worker_thread(partitions=None):
            ns.settings = replace(ns.settings, kafka=f"{HOST}:{external_port}")
            [outcome] = ns.send([build_decision("F-SUBMIT")], wait=True).outcomes
        assert outcome.status == "applied"
    finally:
        broker.kill()
