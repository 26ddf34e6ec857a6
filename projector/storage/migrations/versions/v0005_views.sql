-- A view that exists is replaced in place, so that users' grants and dependent views remain.
-- On Citus, each view must run on the shards. So every join includes `kafka_partition`, and a row is
-- expanded by an immutable function, which the planner inlines.
-- Citus 14.0.1 on PostgreSQL 18 segfaults in `RangeTableOffsetCompat` if one query level has both a
-- join that the planner removed and a flattened UNION ALL. So each UNION ALL has `OFFSET 0`, or is a
-- subquery of a view that `colocate_tables` makes a security barrier.

-- `active` and `courier_id` come from joined tables, so that a condition on either uses an index.
-- The planner removes a join whose column is not read.
CREATE OR REPLACE VIEW orders AS
SELECT o.tenant, o.lane, order_id, o.state, version, merchant_id, allocation.courier_id,
    customer_id, currency, total, captured, refunded, payment_status, open_hold,
    instant(created_at) AS created_at, instant(updated_at) AS updated_at,
    goods, discount, delivery_fee, tip, service_fee, payment_ref, lifecycle,
    open_order.order_key IS NOT NULL AS active, historical,
    instant(o.deadline) AS deadline, instant(o.activate_at) AS activate_at,
    (SELECT f.details ->> 'promotion' FROM fact_rows f
     WHERE (f.order_key, f.event_version, f.kafka_partition)
        = (o.order_key, 1, o.kafka_partition)) AS promotion,
    tax, payment_method, adjusted,
    coalesce(o.attributes, '{}') AS attributes, instant(o.ready_at) AS ready_at, o.delivery
FROM order_rows o
LEFT JOIN open_order_rows open_order
    ON (open_order.order_key, open_order.kafka_partition) = (o.order_key, o.kafka_partition)
LEFT JOIN allocation_rows allocation ON o.delivery IS NOT NULL
    AND (allocation.order_key, allocation.attempt, allocation.kafka_partition, allocation.lane)
        = (o.order_key, o.attempt, o.kafka_partition, o.lane);

-- With a plain equality on `state`, a hash join would read every open order. ANY requires a nested
-- loop, which reads one index range for each state.
CREATE VIEW overdue_orders AS
SELECT o.tenant, o.lane, o.order_id, o.lifecycle, o.state, o.delivery, o.merchant_id, o.courier_id,
    instant(o.entered_at) AS entered_at,
    instant(o.entered_at + state_limit.seconds * 1000000) AS overdue_at, o.kafka_partition
FROM (
    SELECT item ->> 'lifecycle', item ->> 'state', CAST(item -> 'seconds' AS bigint),
        array_agg(kafka_partition)
    FROM configurations, jsonb_array_elements(overdue_limits) AS item GROUP BY item
) AS state_limit (lifecycle, state, seconds, partition_ids)
JOIN open_order_rows polled
    ON polled.state = ANY(ARRAY[state_limit.state])
    AND polled.kafka_partition = ANY(state_limit.partition_ids)
    AND polled.entered_at
        <= CAST((extract(epoch FROM statement_timestamp()) - state_limit.seconds) * 1e6 AS bigint)
JOIN LATERAL (
    SELECT * FROM order_rows
    WHERE (order_key, kafka_partition) = (polled.order_key, polled.kafka_partition) OFFSET 0
) o ON o.lifecycle = state_limit.lifecycle;

CREATE FUNCTION list_lines(lines json) RETURNS TABLE (
    sku text, quantity bigint, unit_price bigint, name text, options text, line_id text
) LANGUAGE sql IMMUTABLE PARALLEL SAFE ROWS 3
BEGIN ATOMIC
    SELECT item.sku, item.quantity, item.unit_price, item.name, item.options,
        coalesce(item.line_id, concat(
            item.sku, '#' || nullif(row_number() OVER (PARTITION BY item.sku ORDER BY position), 1)
        ))
    FROM ROWS FROM (json_to_recordset(lines) AS (
        sku text, quantity bigint, unit_price bigint, line_id text, name text, options text
    )) WITH ORDINALITY AS item (sku, quantity, unit_price, line_id, name, options, position)
    ORDER BY position;
END;

CREATE FUNCTION index_fulfilled(fulfilled json) RETURNS TABLE (quantities jsonb)
LANGUAGE sql IMMUTABLE PARALLEL SAFE ROWS 1
BEGIN ATOMIC
    SELECT coalesce(jsonb_object_agg(coalesce('id:' || line_id, 'sku:' || sku), quantity), '{}')
    FROM json_to_recordset(fulfilled) AS item (sku text, line_id text, quantity bigint);
END;

CREATE OR REPLACE VIEW order_lines AS
SELECT o.tenant, o.lane, o.order_id, line.sku, line.quantity, line.unit_price,
    CASE
        WHEN capture.fulfilled IS NOT NULL THEN CAST(coalesce(
            capture.fulfilled ->> ('id:' || line.line_id),
            capture.fulfilled ->> ('sku:' || line.sku), '0'
        ) AS bigint)
        WHEN capture.whole THEN line.quantity
    END AS fulfilled_quantity,
    line.line_id, line.name, line.options
FROM order_rows o
JOIN fact_rows source ON (source.order_key, source.event_version, source.kafka_partition)
    = (o.order_key, o.terms_version, o.kafka_partition)
LEFT JOIN LATERAL (
    SELECT f.details -> 'fulfilled' IS NULL AS whole,
        CASE WHEN f.details -> 'fulfilled' IS NOT NULL
            THEN (SELECT quantities FROM index_fulfilled(f.details -> 'fulfilled'))
        END AS fulfilled
    FROM fact_rows f
    WHERE (f.order_key, f.kafka_partition) = (o.order_key, o.kafka_partition) AND f.is_capture
    LIMIT 1
) capture ON true
CROSS JOIN list_lines(coalesce(source.terms, source.details) -> 'lines') line;

-- `line_goods` is the sum of the lines, for terms that do not state `goods`.
CREATE FUNCTION list_charges(content json, line_goods bigint)
RETURNS TABLE (code text, payer text, payee text, amount bigint)
LANGUAGE sql IMMUTABLE PARALLEL SAFE ROWS 5
BEGIN ATOMIC
    SELECT charge.* FROM json_to_record(content) AS terms (
        goods bigint, delivery_fee bigint, tip bigint, service_fee bigint, tax bigint,
        discount bigint, charges json
    ), LATERAL (
        SELECT * FROM (VALUES
            ('goods', 'customer', 'merchant', coalesce(line_goods, terms.goods)),
            ('delivery_fee', 'customer', 'courier', terms.delivery_fee),
            ('tip', 'customer', 'courier', terms.tip),
            ('service_fee', 'customer', 'platform', terms.service_fee),
            ('tax', 'customer', 'tax', terms.tax),
            ('discount', 'platform', 'customer', terms.discount)
        ) AS plain (code, payer, payee, amount) WHERE plain.amount <> 0
        UNION ALL
        SELECT item.code, item.payer, item.payee, coalesce(item.amount, CAST(
            div(coalesce(line_goods, terms.goods, 0) * rate_bps + 5000, 10000) AS bigint
        ))
        FROM json_to_recordset(terms.charges)
            AS item (code text, payer text, payee text, amount bigint, rate_bps numeric)
        OFFSET 0
    ) charge;
END;

CREATE VIEW order_charges AS
SELECT o.tenant, o.lane, o.order_id, source.operation_id,
    charge.code, charge.payer, charge.payee, charge.amount, source.is_adjustment
FROM order_rows o
CROSS JOIN LATERAL (
    SELECT operation_id, coalesce(terms, details) AS content, is_adjustment,
        CASE WHEN terms IS NULL AND NOT is_adjustment THEN o.goods END AS goods,
        row_number() OVER (PARTITION BY is_adjustment ORDER BY event_version DESC) AS age
    FROM (
        SELECT operation_id, event_version, terms, details, is_settlement,
            terms IS NULL AND event_version > 1 AS is_adjustment
        FROM fact_rows
        WHERE (order_key, kafka_partition) = (o.order_key, o.kafka_partition)
            AND event_version IS NOT NULL
    ) f
    -- The latest terms stand, unless the hold was released with no closing charges.
    WHERE CASE WHEN is_adjustment THEN details -> 'charges' IS NOT NULL
        ELSE event_version >= o.terms_version
            AND (is_settlement OR o.payment_status IN ('released', 'reversed_terminal') IS NOT TRUE)
    END
    ORDER BY is_adjustment, event_version
) source
CROSS JOIN list_charges(source.content, source.goods) charge
WHERE source.is_adjustment OR source.age = 1;

CREATE OR REPLACE VIEW order_events AS
SELECT o.tenant, o.lane, o.order_id, f.event_version AS version, f.action AS edge,
    f.from_state, f.state AS to_state, f.operation_id,
    instant(f.at) AS at, instant(f.recorded_at) AS recorded_at
FROM order_rows o JOIN fact_rows f USING (order_key, kafka_partition)
WHERE f.event_version IS NOT NULL;

CREATE OR REPLACE VIEW capacity_entries AS
SELECT o.tenant, o.lane, o.order_id, f.operation_id, kind,
    CASE kind WHEN 'merchant' THEN o.merchant_id ELSE f.courier_id END AS resource_id,
    CASE kind WHEN 'merchant' THEN f.merchant_delta ELSE f.courier_delta END AS delta,
    instant(f.at) AS at
FROM order_rows o JOIN fact_rows f USING (order_key, kafka_partition)
JOIN (VALUES ('merchant'), ('courier')) AS kinds (kind)
    ON CASE kind WHEN 'merchant' THEN f.merchant_delta ELSE f.courier_delta END <> 0
WHERE f.merchant_delta <> 0 OR f.courier_delta <> 0;

-- `operation_facts` read every column of `fact_rows`, which would block dropping any of them.
CREATE OR REPLACE VIEW operation_facts AS
SELECT * FROM (
    SELECT f.tenant, f.lane, operation_id, o.order_id, action, status, reason, winner, error_class,
        kafka_partition, kafka_offset, instant(recorded_at) AS recorded_at, instant(at) AS at, detail,
        from_state, f.state, f.version, f.courier_id, sequence, metadata, operation_key
    FROM fact_rows f JOIN order_rows o USING (order_key, kafka_partition)
    UNION ALL
    SELECT tenant, lane, operation_id, order_id, action, status, reason, winner, error_class,
        kafka_partition, kafka_offset, instant(recorded_at), instant(at), detail,
        from_state, state, version, courier_id, sequence, metadata, operation_key
    FROM fact_rows WHERE order_key IS NULL
) facts;

-- The subquery makes the view read-only.
CREATE VIEW operation_conflicts AS
SELECT tenant, lane, operation_id, order_id, action, kafka_partition, kafka_offset, sequence,
    instant(recorded_at) AS recorded_at
FROM (SELECT * FROM conflict_rows) c;

-- Each element of `postings` is [kind, source account, target account, amount].
CREATE FUNCTION list_entries(postings json)
RETURNS TABLE (ordinal bigint, kind text, account text, amount bigint)
LANGUAGE sql IMMUTABLE PARALLEL SAFE ROWS 4
BEGIN ATOMIC
    SELECT entry.ordinal, transfer ->> 0, entry.account, entry.amount
    FROM jsonb_array_elements(CAST(postings AS jsonb))
        WITH ORDINALITY AS transfers (transfer, position)
    CROSS JOIN LATERAL (
        SELECT 2 * position - 1, transfer ->> 1, -CAST(transfer -> 3 AS bigint)
        UNION ALL
        SELECT 2 * position, transfer ->> 2, CAST(transfer -> 3 AS bigint)
        OFFSET 0
    ) AS entry (ordinal, account, amount);
END;

CREATE OR REPLACE VIEW ledger_entries AS
SELECT f.tenant, f.lane, o.order_id, f.operation_id, CAST(entry.ordinal AS integer) AS ordinal,
    entry.account,
    CASE
        WHEN entry.account IN ('customer', 'wallet') THEN o.customer_id
        WHEN entry.account = 'merchant' THEN f.posted_merchant
        WHEN entry.account = 'courier' THEN f.posted_courier
    END AS party,
    coalesce(o.currency, f.currency) AS currency, entry.amount,
    instant(f.at) AS at, instant(f.recorded_at) AS recorded_at, instant(f.posted_at) AS posted_at,
    entry.kind, coalesce(o.historical, false) AS historical
FROM fact_rows f LEFT JOIN order_rows o USING (order_key, kafka_partition)
CROSS JOIN list_entries(f.postings) entry
WHERE f.posted_at IS NOT NULL;

CREATE VIEW party_entries AS
SELECT * FROM (
    SELECT f.tenant, f.lane, CAST('merchant' AS text) AS account, f.posted_merchant AS party,
        coalesce(o.currency, f.currency) AS currency, o.order_id, f.operation_id, f.action,
        transfer ->> 0 AS kind,
        CAST(transfer ->> 3 AS bigint)
            * CASE transfer ->> 2 WHEN 'merchant' THEN 1 ELSE -1 END AS amount,
        coalesce(o.historical, false) AS historical, instant(f.posted_at) AS posted_at,
        kafka_partition
    FROM fact_rows f LEFT JOIN order_rows o USING (order_key, kafka_partition)
    CROSS JOIN jsonb_array_elements(CAST(f.postings AS jsonb)) AS transfer
    WHERE f.posted_merchant IS NOT NULL AND 'merchant' IN (transfer ->> 1, transfer ->> 2)
    UNION ALL
    SELECT f.tenant, f.lane, CAST('courier' AS text) AS account, f.posted_courier AS party,
        coalesce(o.currency, f.currency) AS currency, o.order_id, f.operation_id, f.action,
        transfer ->> 0 AS kind,
        CAST(transfer ->> 3 AS bigint)
            * CASE transfer ->> 2 WHEN 'courier' THEN 1 ELSE -1 END AS amount,
        coalesce(o.historical, false) AS historical, instant(f.posted_at) AS posted_at,
        kafka_partition
    FROM fact_rows f LEFT JOIN order_rows o USING (order_key, kafka_partition)
    CROSS JOIN jsonb_array_elements(CAST(f.postings AS jsonb)) AS transfer
    WHERE f.posted_courier IS NOT NULL AND 'courier' IN (transfer ->> 1, transfer ->> 2)
) entries;

CREATE VIEW balances AS
SELECT tenant, lane, account, party, currency, balance
FROM (SELECT * FROM balance_rows) b WHERE party <> '' AND NOT historical;

CREATE VIEW payouts AS
SELECT f.tenant, f.lane, f.payout_id AS operation_id, f.postings -> 0 ->> 1 AS account,
    coalesce(f.posted_merchant, f.posted_courier) AS party, f.currency,
    CAST(f.postings -> 0 ->> 3 AS bigint) AS amount,
    CASE WHEN failure.payout_id IS NULL THEN 'paid' ELSE 'failed' END AS status,
    instant(f.posted_at) AS posted_at, f.details -> 'historical' IS NOT NULL AS historical
FROM fact_rows f
LEFT JOIN fact_rows failure ON failure.action = 'PAYOUT-FAILED'
    AND (failure.payout_id, failure.lane, failure.tenant, failure.kafka_partition)
        = (f.payout_id, f.lane, f.tenant, f.kafka_partition)
WHERE f.payout_id IS NOT NULL AND f.action = 'PAYOUT';

CREATE FUNCTION sum_settlement(postings json) RETURNS TABLE (
    merchant_amount bigint, courier_amount bigint, platform_amount bigint, tax_amount bigint,
    wallet_amount bigint
) LANGUAGE sql IMMUTABLE PARALLEL SAFE ROWS 1
BEGIN ATOMIC
    SELECT CAST(coalesce(sum(amount) FILTER (WHERE account = 'merchant'), 0) AS bigint),
        CAST(coalesce(sum(amount) FILTER (WHERE account = 'courier'), 0) AS bigint),
        CAST(coalesce(sum(amount) FILTER (WHERE account = 'platform'), 0) AS bigint),
        CAST(coalesce(sum(amount) FILTER (WHERE account = 'tax'), 0) AS bigint),
        CAST(coalesce(sum(amount) FILTER (WHERE account = 'wallet'), 0) AS bigint)
    FROM list_entries(postings) WHERE kind = 'settlement';
END;

CREATE OR REPLACE VIEW settlements AS
SELECT o.tenant, o.lane, o.order_id, o.currency,
    nets.merchant_amount, nets.courier_amount, nets.platform_amount,
    instant(f.at) AS at, instant(f.recorded_at) AS recorded_at, o.merchant_id, f.courier_id,
    nets.tax_amount, nets.wallet_amount, instant(f.posted_at) AS posted_at
FROM order_rows o JOIN fact_rows f USING (order_key, kafka_partition)
CROSS JOIN sum_settlement(f.postings) nets
WHERE f.is_settlement;

CREATE OR REPLACE VIEW deliveries AS
SELECT o.tenant, o.lane, o.order_id, a.attempt, a.courier_id,
    graph.assignment, graph.trip, graph.leg, graph.pickup_stop, graph.dropoff_stop,
    CASE
        WHEN graph.stage = 'released' THEN 'open'
        WHEN o.payment_status IN ('captured', 'settled') THEN 'settled'
        WHEN o.payment_status = 'reversed_terminal' THEN 'reversed_terminal'
        ELSE 'open'
    END AS financial_outcome
FROM order_rows o JOIN allocation_rows a USING (order_key, kafka_partition, lane)
JOIN (VALUES
    ('proposed', 'proposed', 'proposed', 'pending', 'pending', 'pending'),
    ('committed', 'committed', 'active', 'pending', 'pending', 'pending'),
    ('arrived', 'committed', 'active', 'pending', 'arrived', 'pending'),
    ('picked_up', 'committed', 'active', 'picked_up', 'completed', 'pending'),
    ('in_delivery', 'committed', 'in_delivery', 'in_delivery', 'completed', 'pending'),
    ('delivered', 'completed', 'completed', 'delivered', 'completed', 'completed'),
    ('released', 'released', 'released', 'released', 'cancelled', 'cancelled')
) AS graph (stage, assignment, trip, leg, pickup_stop, dropoff_stop)
    ON graph.stage = coalesce(CASE WHEN a.attempt = o.attempt THEN o.delivery END, 'released');

CREATE OR REPLACE VIEW dead_letters AS
SELECT kafka_partition, kafka_offset, reason, key, value, detail,
    instant(recorded_at) AS recorded_at, generation, instant(dismissed_at) AS dismissed_at
FROM (SELECT * FROM dead_letter_rows) d;

ALTER TABLE fact_rows DROP held, DROP captured, DROP released, DROP refunded,
    DROP to_merchant, DROP to_courier, DROP to_platform;
