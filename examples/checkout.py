"""A checkout service that stores its row and the order in one transaction, then responds.

    pip install fastapi
    python examples/checkout.py --database sqlite:///checkout.sqlite --port 8000
    curl -X PUT localhost:8000/checkouts/c-17 --json '{"lane": "mitte", "merchant_id": "m-3",
        "payment_ref": "card-1", "lines": [{"sku": "ramen", "quantity": 2, "unit_price": 1250}]}'

The caller chooses the checkout id, so a request is idempotent and can be retried.
A production service would also authenticate the caller and compute the prices.
"""

import argparse
import asyncio
import os
from typing import Any

import uvicorn
from fastapi import FastAPI, HTTPException, Response
from pydantic import BaseModel
from sqlalchemy import Engine, create_engine, text

from orderlane.schemas.errors import InputError, NotKnownYet
from orderlane.streams import Client, Line, Receipt, Submit

CREATE_TABLE = text(
    "CREATE TABLE IF NOT EXISTS checkouts (id text PRIMARY KEY, basket text NOT NULL)"
)
INSERT_CHECKOUT = text("INSERT INTO checkouts VALUES (:id, :basket) ON CONFLICT DO NOTHING")
SELECT_BASKET = text("SELECT basket FROM checkouts WHERE id = :id")


class Item(BaseModel):
    sku: str
    quantity: int
    unit_price: int


class Basket(BaseModel):
    lane: str
    merchant_id: str
    payment_ref: str
    lines: list[Item]


def store_checkout(engine: Engine, client: Client, checkout_id: str, basket: Basket) -> Receipt:
    """Stores the row and the decision atomically. A retry gets a duplicate outcome."""
    order = Submit(
        operation_id=f"checkout-{checkout_id}",
        order_id=checkout_id,
        lane=basket.lane,
        merchant_id=basket.merchant_id,
        payment_ref=basket.payment_ref,
        currency="EUR",
        lines=[Line(**item.model_dump()) for item in basket.lines],
    )
    with engine.begin() as connection:
        receipt = client.submit(order, connection=connection)
        row = {"id": checkout_id, "basket": basket.model_dump_json()}
        connection.execute(INSERT_CHECKOUT, row)
        if connection.scalar(SELECT_BASKET, row) != row["basket"]:
            raise HTTPException(409, f"checkout {checkout_id!r} exists with a different basket")
    return receipt


def create_app(engine: Engine, client: Client, timeout: float) -> FastAPI:
    app = FastAPI()

    @app.put("/checkouts/{checkout_id}")
    async def put_checkout(checkout_id: str, basket: Basket, response: Response) -> dict[str, Any]:
        try:
            receipt = await asyncio.to_thread(store_checkout, engine, client, checkout_id, basket)
            outcome = await receipt.outcome_async(timeout)
        except InputError as error:
            raise HTTPException(422, str(error)) from None
        except NotKnownYet:
            outcome = None
        # Neither case is a rejection: the decision is stored, and may still be applied.
        if outcome is None or outcome.status == "parked":
            response.status_code = 202
            return {"order_id": checkout_id, "status": "not known yet"}
        if outcome.reason == "order_archived":  # Not a failure: the order may have been placed.
            raise HTTPException(410, f"checkout {checkout_id!r} belongs to an archived order")
        if outcome.status != "applied":
            raise HTTPException(409, outcome.detail)
        return {"order_id": checkout_id, "status": "placed", "total": outcome.total}

    @app.get("/healthz")
    def get_health() -> str:
        if client.failure:  # A failed client cannot recover, so request a restart.
            raise HTTPException(503, str(client.failure))
        return "serving"

    return app


def main() -> None:
    parser = argparse.ArgumentParser(description="A checkout service.")
    parser.add_argument(
        "--database",
        default="sqlite:///checkout.sqlite",
        help="sqlite:/// or postgresql+psycopg://; also stores the outbox",
    )
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--timeout", type=float, default=5, help="seconds to wait for an outcome")
    options = parser.parse_args()

    os.umask(0o077)  # SQLite would create its file, with payment references, world-readable.
    engine = create_engine(options.database, pool_pre_ping=True)
    with engine.begin() as connection:
        connection.execute(CREATE_TABLE)
    with Client(outbox=options.database) as client:
        app = create_app(engine, client, options.timeout)
        uvicorn.run(app, host=options.host, port=options.port, access_log=False)


if __name__ == "__main__":
    main()
