-- These tables have the minimum indexes for a lookup by order id, with or without the lane. Keys
-- use the C collation, which compares faster than a locale. Updated tables have a low fillfactor,
-- which allows HOT updates.

CREATE TABLE IF NOT EXISTS orders (
    tenant text COLLATE "C", lane text COLLATE "C", order_id text COLLATE "C",
    state text, version int, merchant_id text, courier_id text, customer_id text, currency text,
    total bigint, captured bigint, refunded bigint, payment_status text, open_hold bigint,
    created_at timestamptz, updated_at timestamptz,
    PRIMARY KEY (order_id, lane, tenant)
) WITH (fillfactor = 70);

-- The immutable fields of an order. A peer with a state store leaves this table empty.
CREATE TABLE IF NOT EXISTS order_terms (
    tenant text, lane text, order_id text COLLATE "C",
    goods bigint, discount bigint, delivery_fee bigint, tip bigint, service_fee bigint,
    payment_ref text, historical boolean
);
CREATE INDEX IF NOT EXISTS order_terms_by_order ON order_terms (order_id);

CREATE TABLE IF NOT EXISTS order_lines (
    tenant text, lane text, order_id text COLLATE "C",
    sku text, quantity bigint, unit_price bigint, fulfilled_quantity bigint
);
CREATE INDEX IF NOT EXISTS order_lines_by_order ON order_lines (order_id);

CREATE TABLE IF NOT EXISTS order_events (
    tenant text, lane text, order_id text COLLATE "C",
    version int, edge text, from_state text, to_state text, operation_id text, at timestamptz
);
CREATE INDEX IF NOT EXISTS order_events_by_order ON order_events (order_id);

CREATE TABLE IF NOT EXISTS operation_facts (
    tenant text COLLATE "C", lane text COLLATE "C", operation_id text COLLATE "C",
    order_id text COLLATE "C", action text, status text, reason text, winner text, error_class text,
    kafka_partition int, kafka_offset bigint, recorded_at timestamptz,
    digest bigint,  -- NULL if the peer keeps the digest in a state store.
    PRIMARY KEY (operation_id, lane, tenant)
);
CREATE INDEX IF NOT EXISTS operation_facts_by_order ON operation_facts (order_id);

CREATE TABLE IF NOT EXISTS ledger_entries (
    tenant text, lane text, order_id text COLLATE "C",
    operation_id text, ordinal int, account text, party text, currency text, amount bigint,
    at timestamptz, recorded_at timestamptz
);
CREATE INDEX IF NOT EXISTS ledger_entries_by_order ON ledger_entries (order_id);

CREATE TABLE IF NOT EXISTS capacity_entries (
    tenant text, lane text, order_id text COLLATE "C",
    operation_id text, kind text, resource_id text, delta int
);
CREATE INDEX IF NOT EXISTS capacity_entries_by_order ON capacity_entries (order_id);

CREATE TABLE IF NOT EXISTS merchants (
    tenant text COLLATE "C", lane text COLLATE "C", merchant_id text COLLATE "C",
    capacity bigint, in_use int, reserved int, occupied int,
    PRIMARY KEY (merchant_id, lane, tenant)
) WITH (fillfactor = 50);

CREATE TABLE IF NOT EXISTS couriers (
    tenant text COLLATE "C", lane text COLLATE "C", courier_id text COLLATE "C",
    capacity bigint, in_use int, proposed int, committed int, occupied int, availability text,
    PRIMARY KEY (courier_id, lane, tenant)
) WITH (fillfactor = 50);

CREATE TABLE IF NOT EXISTS deliveries (
    tenant text COLLATE "C", lane text COLLATE "C", order_id text COLLATE "C",
    attempt int, courier_id text, assignment text, trip text, leg text,
    pickup_stop text, dropoff_stop text, financial_outcome text,
    PRIMARY KEY (order_id, lane, tenant, attempt)
) WITH (fillfactor = 70);

CREATE TABLE IF NOT EXISTS settlements (
    tenant text, lane text, order_id text COLLATE "C",
    currency text, merchant_amount bigint, courier_amount bigint, platform_amount bigint,
    at timestamptz, recorded_at timestamptz
);
CREATE INDEX IF NOT EXISTS settlements_by_order ON settlements (order_id);

-- The Java consumer's last batch of outcomes, kept until the next batch replaces it.
CREATE TABLE IF NOT EXISTS outbox (kafka_partition int PRIMARY KEY, outcomes bytea COMPRESSION lz4);
