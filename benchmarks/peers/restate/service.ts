// The rules of python_apps/rules.py as virtual objects. Restate deduplicates by Idempotency-Key.

import http2 from "node:http2";
import * as restate from "@restatedev/restate-sdk";

type Terms = {
  merchant_id: string;
  customer_id: string;
  currency: string;
  lines: { sku: string; quantity: number; unit_price: number }[];
  delivery_fee: number;
  tip: number;
  service_fee: number;
  discount?: number;
};
type Decision = { lane: string; action: string; expected_version?: number; courier_id?: string };
type Order = {
  state: string;
  version: number;
  terms: Terms;
  courier_id?: string;
  transfers: [payer: string, payee: string, amount: number][];
};
type Resource = { capacity: number | null; inUse: number };
type Kind = "merchant" | "courier";
type Step = { source: string; target: string; acquires?: Kind; releases?: Kind };

// A slot's stage follows from the order's state, so only 4 of the 12 steps invoke a resource.
const STEPS: Record<string, Step> = {
  "F-MERCHANT-ACCEPT": { source: "submitted", target: "accepted", acquires: "merchant" },
  "F-PREPARE": { source: "accepted", target: "preparing" },
  "F-READY": { source: "preparing", target: "ready", releases: "merchant" },
  ALLOCATE: { source: "ready", target: "ready", acquires: "courier" },
  "F-ASSIGN": { source: "ready", target: "courier_assigned" },
  "F-ARRIVE": { source: "courier_assigned", target: "partner_arrived" },
  "F-PICKUP": { source: "partner_arrived", target: "picked_up" },
  "F-DELIVERING": { source: "picked_up", target: "in_delivery" },
  "F-PAYABLE": { source: "in_delivery", target: "payable", releases: "courier" },
  "F-PAY-OK": { source: "payable", target: "completed" },
  "F-SETTLE": { source: "completed", target: "settled" },
};

function reject(reason: string): never {
  throw new restate.TerminalError(reason, { errorCode: 409 });
}

const resourceObject = restate.object({
  name: "Resource",
  handlers: {
    async setCapacity(ctx: restate.ObjectContext, { capacity }: { capacity: number }) {
      const inUse = (await ctx.get<Resource>("resource"))?.inUse ?? 0;
      ctx.set("resource", { capacity, inUse });
      return { status: "applied" };
    },
    async acquire(ctx: restate.ObjectContext, kind: Kind) {
      const stored = await ctx.get<Resource>("resource");
      if (!stored && kind === "courier") reject("unknown_courier");
      const { capacity, inUse } = stored ?? { capacity: null, inUse: 0 };
      if (capacity !== null && inUse >= capacity) reject(`${kind}_full`);
      ctx.set("resource", { capacity, inUse: inUse + 1 });
    },
    async release(ctx: restate.ObjectContext) {
      const { capacity, inUse } = (await ctx.get<Resource>("resource"))!;
      ctx.set("resource", { capacity, inUse: inUse - 1 });
    },
  },
});

function computeShares(terms: Terms) {
  const merchant = terms.lines.reduce((sum, line) => sum + line.quantity * line.unit_price, 0);
  const courier = terms.delivery_fee + terms.tip;
  const platform = terms.service_fee - (terms.discount ?? 0);
  return { total: merchant + courier + platform, shares: { merchant, courier, platform } };
}

function validateStep(order: Order, decision: Decision): Step {
  const step = STEPS[decision.action] ?? reject("unknown_action");
  const version = decision.expected_version ?? order.version;
  if (version !== order.version) reject(version < order.version ? "stale" : "version_ahead");
  if (order.state !== step.source) reject("illegal_transition");
  if (decision.action === "ALLOCATE") {
    if (order.courier_id) reject("illegal_transition");
  } else if (decision.action === "F-ASSIGN" && !order.courier_id) {
    reject("no_allocation");
  } else if (decision.courier_id && decision.courier_id !== order.courier_id) {
    reject("wrong_courier");
  }
  return step;
}

async function applyStep(ctx: restate.ObjectContext, order: Order, decision: Decision) {
  const step = validateStep(order, decision);
  order.courier_id ??= decision.courier_id;
  const getKey = (kind: Kind) =>
    `${decision.lane}.${kind}.${kind === "merchant" ? order.terms.merchant_id : order.courier_id}`;
  if (step.acquires) {
    await ctx.objectClient(resourceObject, getKey(step.acquires)).acquire(step.acquires);
  }
  // A release cannot be rejected, so the response does not wait for it.
  if (step.releases) ctx.objectSendClient(resourceObject, getKey(step.releases)).release();
  if (decision.action !== "ALLOCATE") order.version += 1;
  order.state = step.target;
  if (decision.action === "F-PAY-OK") {
    order.transfers.push(["hold", "clearing", computeShares(order.terms).total]);
  } else if (decision.action === "F-SETTLE") {
    for (const [payee, amount] of Object.entries(computeShares(order.terms).shares)) {
      order.transfers.push(["clearing", payee, amount]);
    }
  }
}

const orderObject = restate.object({
  name: "Order",
  handlers: {
    async decide(ctx: restate.ObjectContext, decision: Decision & Terms) {
      let order = await ctx.get<Order>("order");
      if (decision.action === "F-SUBMIT") {
        if (order) reject("order_exists");
        const { lane, action, ...terms } = decision;
        const total = computeShares(terms).total;
        order = { state: "submitted", version: 1, terms, transfers: [["customer", "hold", total]] };
      } else {
        order ??= reject("unknown_order");
        await applyStep(ctx, order, decision);
      }
      ctx.set("order", order);
      return { status: "applied", state: order.state, version: order.version };
    },
  },
});

// `restate.serve` would listen on every interface.
http2
  .createServer(restate.createEndpointHandler({ services: [orderObject, resourceObject] }))
  .listen(Number(process.env.PORT), "127.0.0.1");
