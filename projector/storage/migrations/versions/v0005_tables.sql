-- Table rewrites fill the new columns, because an UPDATE would fire users' triggers and send every
-- row to logical replication. A rewrite reads other tables only through functions.

CREATE FUNCTION get_event_time(bigint, integer) RETURNS bigint LANGUAGE sql STABLE
RETURN (SELECT recorded_at FROM fact_rows WHERE order_key = $1 AND event_version = $2);
DROP INDEX orders_by_id, active_orders, orders_by_activation, orders_by_deadline;
ALTER TABLE order_rows DROP CONSTRAINT order_rows_pkey, DROP CONSTRAINT money_in_bounds,
    ADD payment_method text NOT NULL DEFAULT 'card', ADD kafka_partition smallint,
    ADD terms_version integer NOT NULL DEFAULT 1, ADD entered_at bigint,
    ADD tax bigint NOT NULL DEFAULT 0, ADD adjusted bigint NOT NULL DEFAULT 0, ADD charges jsonb,
    ADD attributes jsonb, ADD ready_at bigint, ADD stage_entered_at bigint;
ALTER TABLE order_rows
    ALTER entered_at TYPE bigint USING coalesce(get_event_time(order_key, version), updated_at),
    ALTER kafka_partition TYPE smallint USING order_key >> 48,
    ALTER entered_at SET NOT NULL, ALTER kafka_partition SET NOT NULL,
    ADD CONSTRAINT money_in_bounds CHECK (least(open_hold, captured, refunded) >= 0);
ALTER TABLE order_rows ADD PRIMARY KEY (order_key, kafka_partition),
    ALTER payment_method DROP DEFAULT, ALTER terms_version DROP DEFAULT,
    ALTER tax DROP DEFAULT, ALTER adjusted DROP DEFAULT,
    RESET (autovacuum_vacuum_scale_factor), SET (fillfactor = 45);
DROP FUNCTION get_event_time;
CREATE UNIQUE INDEX orders_by_id ON order_rows (order_id, lane, tenant, kafka_partition);
CREATE INDEX orders_by_merchant ON order_rows (merchant_id, lane, order_key);
CREATE INDEX orders_by_customer ON order_rows (customer_id) WHERE customer_id IS NOT NULL;
CREATE INDEX orders_by_payment ON order_rows (payment_ref) WHERE payment_ref IS NOT NULL;

DROP INDEX resources_by_id;
ALTER TABLE resource_rows DROP CONSTRAINT resource_rows_pkey, ADD kafka_partition smallint;
ALTER TABLE resource_rows ALTER kafka_partition TYPE smallint USING resource_key >> 48;
ALTER TABLE resource_rows ADD PRIMARY KEY (resource_key, kafka_partition);
CREATE UNIQUE INDEX resources_by_id
    ON resource_rows (resource_id, lane, tenant, kind, kafka_partition);

-- `posted_at` is the running maximum of `recorded_at`. The two differ for few facts.
-- The table is unlogged to keep it out of users' publications, whose subscribers lack the table.
CREATE UNLOGGED TABLE late_postings AS
SELECT operation_key, posted_at FROM (
    SELECT operation_key, recorded_at,
        max(recorded_at) OVER (PARTITION BY kafka_partition ORDER BY sequence) AS posted_at
    FROM fact_rows
    WHERE true IN (held <> 0, captured <> 0, released <> 0, refunded <> 0,
        to_merchant <> 0, to_courier <> 0, to_platform <> 0)
) postings WHERE posted_at > recorded_at;
CREATE INDEX ON late_postings (operation_key);
CREATE FUNCTION get_late_posting_time(uuid) RETURNS bigint LANGUAGE sql STABLE
RETURN (SELECT posted_at FROM late_postings WHERE operation_key = $1);

-- The next two functions write the same bytes as the processor, because `rebuild` compares them.
CREATE FUNCTION format_transfer(kind text, source text, target text, amount bigint) RETURNS text
LANGUAGE sql STABLE
RETURN CASE
    WHEN amount > 0 THEN format('["%s",%s,"%s",%s]', kind, to_json(source), target, amount)
    WHEN amount < 0 THEN format('["%s","%s",%s,%s]', kind, target, to_json(source), -amount)
END;
CREATE FUNCTION get_fulfilled_terms(key bigint, amount bigint, to_platform bigint) RETURNS json
LANGUAGE sql STABLE
RETURN (
    SELECT json_strip_nulls(json_build_object(
        'goods', nullif(amount - delivery_fee - tip - to_platform, 0),
        'delivery_fee', nullif(delivery_fee, 0), 'tip', nullif(tip, 0),
        'service_fee', nullif(service_fee, 0), 'discount', nullif(service_fee - to_platform, 0)
    )) FROM order_rows WHERE order_key = key
);
CREATE FUNCTION get_merchant_id(bigint) RETURNS text LANGUAGE sql STABLE
RETURN (SELECT merchant_id FROM order_rows WHERE order_key = $1);

DROP INDEX facts_by_order, ledger_by_time;
-- An offset gives the same result as the zone UTC, whose name would be looked up on each call.
CREATE OR REPLACE FUNCTION instant(micros bigint) RETURNS timestamptz
LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN (
    timestamp 'epoch'
    + micros / 1000000 * interval '1 second'
    + mod(micros, 1000000) * interval '1 microsecond'
) AT TIME ZONE interval '0';
ALTER TABLE fact_rows DROP CONSTRAINT fact_rows_pkey, ADD postings json, ADD terms json,
    ADD posted_merchant text, ADD posted_courier text, ADD currency text, ADD payout_id text,
    ADD is_capture boolean, ADD is_settlement boolean,
    ADD posted_at bigint, ADD order_adjusted bigint;
ALTER TABLE fact_rows
    ALTER postings TYPE json USING CAST('[' || nullif(concat_ws(',',
        format_transfer('hold', 'customer', 'hold', held),
        format_transfer('capture', 'hold', 'clearing', captured),
        format_transfer('settlement', 'clearing', 'merchant', to_merchant),
        format_transfer('settlement', 'clearing', 'courier', to_courier),
        format_transfer('settlement', 'clearing', 'platform', to_platform),
        format_transfer('release', 'hold', 'customer', released),
        CASE WHEN refunded > 0 THEN format_transfer(
            'refund', coalesce(details ->> 'payer', 'platform'), 'customer', refunded
        ) END
    ), '') || ']' AS json),
    ALTER terms TYPE json USING CASE WHEN captured IS NOT NULL AND details -> 'fulfilled' IS NOT NULL
        THEN get_fulfilled_terms(order_key, captured, to_platform) END,
    ALTER posted_merchant TYPE text USING CASE
        WHEN to_merchant <> 0 OR refunded > 0 AND details ->> 'payer' = 'merchant'
        THEN get_merchant_id(order_key) END,
    ALTER posted_courier TYPE text USING CASE
        WHEN to_courier <> 0 OR refunded > 0 AND details ->> 'payer' = 'courier' THEN courier_id END,
    ALTER is_capture TYPE boolean USING nullif(captured IS NOT NULL, false),
    ALTER is_settlement TYPE boolean USING nullif(to_merchant IS NOT NULL, false),
    ALTER posted_at TYPE bigint USING CASE
        WHEN true IN (held <> 0, captured <> 0, released <> 0, refunded <> 0,
            to_merchant <> 0, to_courier <> 0, to_platform <> 0)
        THEN coalesce(get_late_posting_time(operation_key), recorded_at) END;
DROP FUNCTION get_late_posting_time, format_transfer, get_fulfilled_terms, get_merchant_id;
DROP TABLE late_postings;
ALTER TABLE fact_rows ADD PRIMARY KEY (operation_key, kafka_partition);
CREATE UNIQUE INDEX facts_by_order ON fact_rows (order_key, event_version, kafka_partition);
CREATE INDEX postings_by_merchant ON fact_rows (posted_merchant, lane, posted_at)
    WHERE posted_merchant IS NOT NULL;
CREATE INDEX postings_by_courier ON fact_rows (posted_courier, lane, posted_at)
    WHERE posted_courier IS NOT NULL;
CREATE UNIQUE INDEX payouts_by_id ON fact_rows (payout_id, lane, tenant, action, kafka_partition)
    WHERE payout_id IS NOT NULL;
-- This index serves ledger queries for a period. Its predicate is that of `ledger_entries`.
CREATE INDEX ledger_by_time ON fact_rows USING brin (
    instant(at) timestamptz_minmax_multi_ops, instant(posted_at) timestamptz_minmax_multi_ops
) WITH (autosummarize = on) WHERE posted_at IS NOT NULL;

ALTER TABLE partitions ADD last_posted_at bigint NOT NULL DEFAULT 0;
ALTER TABLE partitions ALTER last_posted_at DROP DEFAULT;
UPDATE partitions p SET last_posted_at = last.posted_at
FROM (
    SELECT kafka_partition, max(posted_at) AS posted_at FROM fact_rows
    WHERE posted_at IS NOT NULL GROUP BY kafka_partition
) last
WHERE last.kafka_partition = p.kafka_partition;

-- The vacuum threshold is low, because the policies' queries scan dead index entries until vacuum
-- removes the entries.
CREATE TABLE open_order_rows (
    order_key bigint,
    entered_at bigint,
    deadline bigint,
    activate_at bigint,
    kafka_partition smallint,
    state text,
    queue text,
    queue_time bigint,
    PRIMARY KEY (order_key, kafka_partition)
) WITH (autovacuum_vacuum_scale_factor = 0.02);
INSERT INTO open_order_rows (order_key, deadline, activate_at, kafka_partition)
SELECT order_key, deadline, activate_at, kafka_partition FROM order_rows WHERE active;
CREATE INDEX open_orders_by_state ON open_order_rows (state, entered_at) WHERE state IS NOT NULL;
CREATE INDEX open_orders_by_queue ON open_order_rows (queue, queue_time) WHERE queue IS NOT NULL;
CREATE INDEX open_orders_by_activation ON open_order_rows (state, activate_at)
    WHERE state IS NOT NULL AND activate_at IS NOT NULL;
CREATE INDEX open_orders_by_deadline ON open_order_rows (state, deadline)
    WHERE state IS NOT NULL AND deadline IS NOT NULL;

CREATE TABLE allocation_rows (
    order_key bigint,
    attempt integer,
    kafka_partition smallint,
    lane text NOT NULL,
    courier_id text NOT NULL,
    PRIMARY KEY (order_key, attempt, kafka_partition)
);
-- A corrupt fact must not fail the migration, because `rebuild --repair` requires the new schema.
INSERT INTO allocation_rows
SELECT order_key, attempt, kafka_partition, lane, courier_id FROM fact_rows
WHERE (order_key, attempt, courier_id) IS NOT NULL
ON CONFLICT DO NOTHING;
CREATE INDEX allocations_by_courier ON allocation_rows (courier_id, lane, order_key);

ALTER TABLE dead_letter_rows ADD dismissed_at bigint;
CREATE INDEX open_dead_letters ON dead_letter_rows
    (kafka_partition, recorded_at, generation, kafka_offset) WHERE dismissed_at IS NULL;
CREATE INDEX dismissed_dead_letters ON dead_letter_rows
    (kafka_partition, recorded_at, generation, kafka_offset) WHERE dismissed_at IS NOT NULL;

-- The table starts empty, because conflicts under rules version 1 are not stored.
CREATE TABLE conflict_rows (
    kafka_partition smallint,
    sequence bigint,
    kafka_offset bigint NOT NULL,
    recorded_at bigint NOT NULL,
    tenant text NOT NULL,
    lane text NOT NULL,
    operation_id text NOT NULL,
    action text NOT NULL,
    order_id text,
    PRIMARY KEY (kafka_partition, sequence)
);
CREATE INDEX conflicts_by_order ON conflict_rows (order_id) WHERE order_id IS NOT NULL;
CREATE INDEX conflicts_by_operation ON conflict_rows (operation_id);

CREATE TABLE balance_rows (
    entry_count bigint NOT NULL,
    kafka_partition smallint,
    historical boolean,
    tenant text,
    lane text,
    account text,
    party text,
    currency text,
    balance numeric NOT NULL,
    PRIMARY KEY (party, lane, tenant, account, currency, historical, kafka_partition)
) WITH (fillfactor = 50);
INSERT INTO balance_rows
SELECT count(*), kafka_partition, o.historical, o.tenant, o.lane, entry.account,
    coalesce(CASE entry.account
        WHEN 'merchant' THEN posted_merchant WHEN 'courier' THEN posted_courier
    END, ''),
    o.currency, sum(entry.sign * CAST(transfer ->> 3 AS bigint))
FROM fact_rows f JOIN order_rows o USING (order_key, kafka_partition),
    json_array_elements(f.postings) AS transfer,
    LATERAL (VALUES (transfer ->> 1, -1), (transfer ->> 2, 1)) AS entry (account, sign)
WHERE f.posted_at IS NOT NULL
GROUP BY 2, 3, 4, 5, 6, 7, 8;
