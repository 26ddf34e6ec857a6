// Takes a `delivery` order from checkout to payout, with the types generated from /openapi.json.
import assert from "node:assert/strict";
import createClient from "openapi-fetch";
import type { components, paths } from "./orderlane.d.ts";

type Decision = components["schemas"]["Decision"];
type Client = ReturnType<typeof createClient<paths>>;

function connect(role: string): Client {
  const token = process.env[`${role.toUpperCase()}_TOKEN`];
  const headers = { Authorization: `Bearer ${token}`, Prefer: "wait=60" };
  return createClient<paths>({ baseUrl: process.env.ORDERLANE_URL, headers });
}

const service = connect("service");
const merchant = connect("merchant");
const courier = connect("courier");
const customer = connect("customer");
const lane = "mitte";
const order_id = "2027/01 заказ #1";

function submit(client: Client, body: Decision, key: string = crypto.randomUUID()) {
  return client.POST("/v1/decisions", { body, params: { header: { "Idempotency-Key": key } } });
}

async function apply(client: Client, body: Decision, key?: string) {
  const { data, error } = await submit(client, body, key);
  assert(data?.status === "applied", JSON.stringify({ body, data, error }));
  return data;
}

async function readOrder(client: Client) {
  const params = { path: { lane, order_id } };
  const { data, error } = await client.GET("/v1/lanes/{lane}/orders/{order_id}", { params });
  assert(data, JSON.stringify(error));
  return data;
}

await apply(merchant, { action: "SET-MERCHANT", capacity: 5 });
await apply(courier, { action: "SET-COURIER", capacity: 1 });

const checkout = {
  action: "PLACE-ORDER",
  lifecycle: "delivery",
  lane,
  order_id,
  merchant_id: "m",
  customer_id: "u",
  currency: "EUR",
  lines: [{ sku: "ramen", quantity: 2, unit_price: 1250 }],
  delivery_fee: 299,
  tip: 100,
  charges: [{ code: "commission", payer: "merchant", payee: "platform", rate_bps: 2000 }],
} satisfies Decision;
assert.equal((await apply(service, checkout, "checkout")).total, 2899);
assert.equal((await apply(service, checkout, "checkout")).duplicate, true);
const conflict = await submit(service, { ...checkout, tip: 1 }, "checkout");
assert.equal(conflict.response.status, 422);
assert.equal(conflict.error?.outcome?.reason, "operation_conflict");

// @ts-expect-error: a line requires `quantity`.
const malformed = await submit(service, { ...checkout, lines: [{ sku: "a", unit_price: -1 }] });
assert.deepEqual(
  malformed.error?.errors?.map((error) => error.pointer),
  ["/lines/0/quantity", "/lines/0/unit_price"],
);

const placedOrder = await readOrder(customer);
assert.equal(placedOrder.total, 2899);
assert.deepEqual(placedOrder.edges.map((edge) => edge.action), ["CANCEL-BY-CUSTOMER"]);

await apply(merchant, { action: "ACCEPT-ORDER", order_id, expected_version: placedOrder.version });
const cancellation = await submit(customer, { action: "CANCEL-BY-CUSTOMER", order_id });
assert.equal(cancellation.response.status, 403);
await apply(service, { action: "ALLOCATE", lane, order_id, courier_id: "c" });
await apply(courier, { action: "ACCEPT-OFFER", order_id });
await apply(merchant, { action: "MARK-READY", order_id });
await apply(courier, { action: "PICK-UP", order_id });
assert.equal((await readOrder(courier)).lines[0]?.unit_price, null);
await apply(courier, { action: "HAND-OVER", order_id }, "hand/over");

const operation = await courier.GET("/v1/lanes/{lane}/operations/{operation_id}", {
  params: { path: { lane, operation_id: "hand/over" } },
});
assert(operation.data?.status === "applied", JSON.stringify(operation));
assert.equal(operation.data.state, "delivered");

const settlement = await service.POST("/v1/decisions/batch", {
  body: [
    { action: "CAPTURE-PAYMENT", lane, order_id, operation_id: "capture" },
    { action: "SETTLE-ORDER", lane, order_id, operation_id: "settle" },
  ],
});
assert.deepEqual(settlement.data?.map((outcome) => outcome.status), ["applied", "applied"]);

const page = await customer.GET("/v1/orders", { params: { query: { active: false } } });
assert.deepEqual(page.data?.items.map((order) => [order.order_id, order.state]), [[order_id, "settled"]]);

const merchantPath = { lane, merchant_id: "m" };
const courierPath = { lane, courier_id: "c" };
const merchantAccount = await merchant.GET("/v1/lanes/{lane}/merchants/{merchant_id}", {
  params: { path: merchantPath },
});
const courierAccount = await courier.GET("/v1/lanes/{lane}/couriers/{courier_id}", {
  params: { path: courierPath },
});
assert.deepEqual(merchantAccount.data?.balances, [{ currency: "EUR", balance: 2000 }]);
assert.deepEqual(courierAccount.data?.balances, [{ currency: "EUR", balance: 399 }]);

await apply(service, { action: "PAYOUT", ...merchantPath, currency: "EUR", amount: 2000 });
await apply(service, { action: "PAYOUT", ...courierPath, currency: "EUR", amount: 399 });

const DAY_MILLISECONDS = 86_400_000;
const formatDate = (days: number) =>
  new Date(Date.now() + days * DAY_MILLISECONDS).toISOString().slice(0, 10);
const statement = await merchant.GET("/v1/lanes/{lane}/merchants/{merchant_id}/statement", {
  params: { path: merchantPath, query: { from: formatDate(-1), to: formatDate(2) } },
});
const [euros] = statement.data?.currencies ?? [];
assert(euros, JSON.stringify(statement.error));
assert.equal(euros.closing_balance, 0);
assert.equal(euros.entries.at(-1)?.amount, -2000);
