"""The DBOS peer: a request is a workflow of one transaction, whose id is the idempotency key."""

import asyncio
import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager

import rules
import statements
from dbos import DBOS, SetWorkflowID, SQLAlchemyDatasource
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse
from sqlalchemy import Connection

THREAD_COUNT = 8
DATABASE_URL, SCHEMA = os.environ["PEER_DATABASE"], os.environ["PEER_SCHEMA"]
ENGINE_OPTIONS = {
    "pool_size": THREAD_COUNT + 4,
    "pool_pre_ping": False,
    "connect_args": {"options": os.environ["PEER_OPTIONS"], "prepare_threshold": 1},
}
_OPTIONAL_FIELDS = dict.fromkeys(("order_id", "expected_version", "courier_id", "metadata", "at"))
_OPTIONAL_DETAILS = {"discount": 0, "payment_ref": None, "historical": False}

DBOS(
    config={
        "name": "orders",
        "system_database_url": DATABASE_URL,
        "dbos_system_schema": SCHEMA,
        "db_engine_kwargs": dict(ENGINE_OPTIONS),
        "executor_id": str(os.getpid()),
        "enable_otlp": False,
        "log_level": "WARNING",
    }
)
datasource = SQLAlchemyDatasource.create(DATABASE_URL, dict(ENGINE_OPTIONS), schema=SCHEMA)
with datasource.engine.connect() as reflection_connection:
    READS, WRITES = statements.build_statements(reflection_connection, SCHEMA)
LOCKING_READS = {kind: query.with_for_update() for kind, query in READS.items()}
executor = ThreadPoolExecutor(THREAD_COUNT)


class LockingStore:
    """Locks the order's row and then the resource's row, so transactions cannot deadlock."""

    def __init__(self, connection: Connection, decision: dict) -> None:
        self._connection, self._decision = connection, decision

    def get(self, kind: str, name: str) -> dict | None:
        if kind == "operation":  # DBOS has already deduplicated the workflow id.
            return None
        return statements.read_state(self._connection, LOCKING_READS, self._decision, kind, name)

    def put(self, kind: str, name: str, value: dict) -> None:
        """Does nothing, since `apply_decision` writes every change from the result's rows."""


# With row locks, READ COMMITTED is correct and needs no serialization retries.
@datasource.transaction(isolation_level="READ COMMITTED")
def apply_decision(fields: dict) -> dict:
    decision = {"tenant": "default", "operation_id": DBOS.workflow_id} | _OPTIONAL_FIELDS | fields
    decision["details"] = _OPTIONAL_DETAILS | fields
    connection = datasource.sql_session().connection()
    store = LockingStore(connection, decision)
    result = rules.process_decision(decision, store, 0, 0, time.time_ns() // 1000)
    for table, rows in statements.group_rows_by_table(result).items():
        if table != "operation_facts":  # DBOS stores the workflow's input and result.
            connection.execute(WRITES[table], rows)
    return {name: result.outcome.get(name) for name in ("status", "reason", "state", "version")}


@DBOS.workflow()
def decide(fields: dict) -> dict:
    return apply_decision(fields)


def run_workflow(idempotency_key: str, fields: dict) -> dict:
    with SetWorkflowID(idempotency_key):
        return decide(fields)


@asynccontextmanager
async def run_dbos(_: FastAPI):
    DBOS.launch()
    yield
    DBOS.destroy()


app = FastAPI(lifespan=run_dbos)


@app.get("/healthz")
async def get_health() -> dict:
    return {}


@app.post("/v1/decisions")
async def submit_decision(request: Request) -> JSONResponse:
    arguments = request.headers["idempotency-key"], await request.json()
    outcome = await asyncio.get_running_loop().run_in_executor(executor, run_workflow, *arguments)
    return JSONResponse(outcome, 200 if outcome["status"] == "applied" else 409)
