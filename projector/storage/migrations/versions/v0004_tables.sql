-- Seconds and microseconds are added separately, because intervals multiply in floating point.
CREATE FUNCTION instant(micros bigint) RETURNS timestamptz
LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN (
    timestamp 'epoch'
    + micros / 1000000 * interval '1 second'
    + mod(micros, 1000000) * interval '1 microsecond'
) AT TIME ZONE 'UTC';

CREATE FUNCTION operation_key(tenant text, lane text, operation_id text) RETURNS uuid
LANGUAGE sql STABLE PARALLEL SAFE
RETURN encode(
    substr(sha256(convert_to(lane, 'UTF8')), 1, 4) || substr(sha256(
        convert_to(tenant, 'UTF8') || '\x00'::bytea || convert_to(lane, 'UTF8')
        || '\x00'::bytea || convert_to(operation_id, 'UTF8')
    ), 1, 12),
    'hex'
)::uuid;

CREATE TABLE fact_rows (
    operation_key uuid PRIMARY KEY,
    content bigint NOT NULL,
    kafka_offset bigint NOT NULL,
    sequence bigint NOT NULL,
    recorded_at bigint NOT NULL,
    at bigint NOT NULL,
    order_key bigint,
    held bigint,
    captured bigint,
    released bigint,
    refunded bigint,
    to_merchant bigint,
    to_courier bigint,
    to_platform bigint,
    order_captured bigint,
    order_refunded bigint,
    event_version integer,
    version integer,
    attempt integer,
    kafka_partition smallint NOT NULL,
    generation smallint NOT NULL,
    merchant_delta smallint,
    courier_delta smallint,
    tenant text NOT NULL,
    lane text NOT NULL,
    operation_id text NOT NULL,
    action text NOT NULL,
    status text NOT NULL,
    from_state text,
    state text,
    courier_id text,
    order_id text,
    reason text,
    detail text,
    winner text,
    error_class text,
    details json,
    metadata json
);
CREATE UNIQUE INDEX facts_by_order ON fact_rows (order_key, event_version);
CREATE INDEX facts_by_order_id ON fact_rows (order_id, event_version) WHERE order_id IS NOT NULL;
-- This index serves ledger queries for a period. Its predicate is that of `ledger_entries`.
CREATE INDEX ledger_by_time ON fact_rows
USING brin (instant(at) timestamptz_minmax_multi_ops) WITH (autosummarize = on)
WHERE coalesce(held, captured, to_merchant, to_courier, to_platform, released, refunded)
    IS NOT NULL;

-- The low fillfactor allows heap-only updates, which do not write to the indexes.
-- The vacuum threshold is low, because the policies' queries scan dead index entries until vacuum
-- removes the entries.
CREATE TABLE order_rows (
    order_key bigint PRIMARY KEY,
    goods bigint NOT NULL,
    discount bigint NOT NULL,
    delivery_fee bigint NOT NULL,
    tip bigint NOT NULL,
    service_fee bigint NOT NULL,
    total bigint NOT NULL,
    created_at bigint NOT NULL,
    updated_at bigint NOT NULL,
    open_hold bigint NOT NULL,
    captured bigint NOT NULL,
    refunded bigint NOT NULL,
    deadline bigint,
    activate_at bigint,
    version integer NOT NULL,
    attempt integer NOT NULL,
    active boolean NOT NULL,
    historical boolean NOT NULL,
    payment_status text,
    merchant_slot text,
    delivery text,
    courier_id text,
    state text NOT NULL,
    tenant text NOT NULL,
    lane text NOT NULL,
    order_id text NOT NULL,
    lifecycle text NOT NULL,
    merchant_id text NOT NULL,
    currency text NOT NULL,
    customer_id text,
    payment_ref text,
    CONSTRAINT money_in_bounds CHECK (open_hold >= 0 AND refunded BETWEEN 0 AND captured)
) WITH (fillfactor = 50, autovacuum_vacuum_scale_factor = 0.02);
CREATE UNIQUE INDEX orders_by_id ON order_rows (order_id, lane, tenant);
CREATE INDEX active_orders ON order_rows (historical, state, updated_at) WHERE active;
CREATE INDEX orders_by_activation ON order_rows (state, activate_at)
    WHERE active AND NOT historical AND activate_at IS NOT NULL;
CREATE INDEX orders_by_deadline ON order_rows (state, deadline)
    WHERE active AND NOT historical AND deadline IS NOT NULL;

CREATE TABLE resource_rows (
    resource_key bigint PRIMARY KEY,
    capacity bigint,
    reserved integer NOT NULL,
    committed integer NOT NULL,
    occupied integer NOT NULL,
    kind text NOT NULL,
    tenant text NOT NULL,
    lane text NOT NULL,
    resource_id text NOT NULL,
    CONSTRAINT slots_in_bounds CHECK (least(reserved, committed, occupied) >= 0)
) WITH (fillfactor = 40);
CREATE UNIQUE INDEX resources_by_id ON resource_rows (resource_id, lane, tenant, kind);
CREATE INDEX couriers_by_lane ON resource_rows (lane, tenant) WHERE kind = 'courier';

CREATE TABLE pending_rows (
    operation_key uuid PRIMARY KEY,
    content bigint NOT NULL,
    kafka_offset bigint NOT NULL,
    recorded_at bigint NOT NULL,
    place bigint NOT NULL,
    sequence bigint NOT NULL,
    wait_until bigint,
    kafka_partition smallint NOT NULL,
    generation smallint NOT NULL,
    tenant text NOT NULL,
    lane text NOT NULL,
    operation_id text NOT NULL,
    action text NOT NULL,
    status text NOT NULL,
    detail text NOT NULL,
    order_id text,
    reason text,
    error_class text,
    decision bytea NOT NULL
);
CREATE INDEX pending_by_order ON pending_rows (order_id, lane, tenant);
CREATE INDEX pending_by_limit ON pending_rows (kafka_partition, wait_until);

CREATE TABLE dead_letter_rows (
    kafka_partition smallint,
    generation smallint,
    kafka_offset bigint,
    recorded_at bigint NOT NULL,
    is_json boolean NOT NULL,
    reason text NOT NULL,
    detail text NOT NULL,
    key bytea,
    value bytea,
    PRIMARY KEY (kafka_partition, generation, kafka_offset)
);

CREATE TABLE outbox (
    kafka_partition smallint,
    last_sequence bigint,
    size integer NOT NULL,
    records bytea NOT NULL,
    PRIMARY KEY (kafka_partition, last_sequence)
);
-- `records` is already compressed.
ALTER TABLE outbox ALTER records SET STORAGE EXTERNAL;

CREATE TABLE partitions (
    kafka_partition smallint PRIMARY KEY,
    generation smallint NOT NULL,
    next_offset bigint NOT NULL,
    answered_to bigint NOT NULL,
    last_sequence bigint NOT NULL,
    outcome_shift bigint NOT NULL,
    lease_expires timestamptz,
    cluster_id text NOT NULL,
    decisions_topic_id text NOT NULL,
    outcomes_topic_id text NOT NULL,
    lease_token text,
    lease_owner text,
    halt text
) WITH (fillfactor = 20);

CREATE TABLE configurations (
    kafka_partition smallint PRIMARY KEY,
    partitions integer NOT NULL,
    lifecycles text[] NOT NULL
);

CREATE TABLE interventions (
    kafka_partition smallint,
    generation smallint,
    at timestamptz NOT NULL,
    outcomes_lost_to bigint,
    decisions_replaced boolean NOT NULL,
    command text NOT NULL,
    detail text NOT NULL,
    operator text NOT NULL,
    PRIMARY KEY (kafka_partition, generation)
);

CREATE TABLE replaced_rows (
    at timestamptz NOT NULL,
    table_name text NOT NULL,
    content json NOT NULL
);
