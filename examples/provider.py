"""A mock payment provider for payments.py. It moves no real money.

    pip install fastapi
    python examples/provider.py --file provider.sqlite --port 8001

    POST /holds      sets the amount that is held on a card; 0 releases the hold
    POST /captures   collects held money
    POST /charges    collects money with no hold
    POST /refunds    returns money to a card
    POST /transfers  pays a bank account
    POST /reversals  permanently reverses the payment that has the same idempotency key

Each idempotency key takes effect at most once. A `payment_ref` that contains "declined" is
declined, unless the amount is 0. GET lists a resource's payments that were not reversed.
"""

import argparse
import sqlite3
from typing import Annotated, Literal

import uvicorn
from fastapi import FastAPI, Header, HTTPException
from pydantic import BaseModel

Resource = Literal["holds", "captures", "charges", "refunds", "transfers"]


class Payment(BaseModel):
    order_id: str | None = None
    payment_ref: str | None
    amount: int
    currency: str


def create_app(database: sqlite3.Connection) -> FastAPI:
    """Creates the app. Its routes are `async`, so that only one thread uses `database`."""
    database.execute("CREATE TABLE IF NOT EXISTS payments (key text PRIMARY KEY, resource, body)")
    database.execute("CREATE TABLE IF NOT EXISTS reversals (key text PRIMARY KEY)")
    app = FastAPI()

    @app.post("/reversals")
    async def create_reversal(idempotency_key: Annotated[str, Header()]) -> None:
        with database:
            database.execute("INSERT OR IGNORE INTO reversals VALUES (?)", [idempotency_key])

    @app.post("/{resource}")
    async def create_payment(
        resource: Resource, payment: Payment, idempotency_key: Annotated[str, Header()]
    ) -> Payment:
        if payment.amount and "declined" in (payment.payment_ref or ""):
            raise HTTPException(402, f"payment_ref {payment.payment_ref!r} was declined")
        row = idempotency_key, resource, payment.model_dump_json()
        with database:
            database.execute("INSERT OR IGNORE INTO payments VALUES (?, ?, ?)", row)
        stored_rows = database.execute("SELECT * FROM payments WHERE key = ?", [idempotency_key])
        if stored_rows.fetchone() != row:
            raise HTTPException(409, f"key {idempotency_key!r} belongs to another payment")
        return payment

    @app.get("/{resource}")
    async def list_payments(resource: Resource) -> list[Payment]:
        rows = database.execute(
            "SELECT body FROM payments WHERE resource = ? AND key NOT IN reversals ORDER BY rowid",
            [resource],
        )
        return [Payment.model_validate_json(body) for (body,) in rows]

    return app


def main() -> None:
    parser = argparse.ArgumentParser(description="A mock payment provider.")
    parser.add_argument("--file", default="provider.sqlite")
    parser.add_argument("--port", type=int, default=8001)
    options = parser.parse_args()

    app = create_app(sqlite3.connect(options.file))
    uvicorn.run(app, host="127.0.0.1", port=options.port, access_log=False)


if __name__ == "__main__":
    main()
