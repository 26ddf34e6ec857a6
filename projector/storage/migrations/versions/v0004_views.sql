-- The subquery in this and the other one-table views makes them read-only.
CREATE VIEW orders AS
SELECT tenant, lane, order_id, state, version, merchant_id, courier_id, customer_id, currency,
    total, captured, refunded, payment_status, open_hold,
    instant(created_at) AS created_at, instant(updated_at) AS updated_at,
    goods, discount, delivery_fee, tip, service_fee, payment_ref, lifecycle, active, historical,
    instant(deadline) AS deadline, instant(activate_at) AS activate_at,
    (SELECT f.details ->> 'promotion' FROM fact_rows f
     WHERE f.order_key = o.order_key AND f.event_version = 1) AS promotion
FROM (SELECT * FROM order_rows) o;

CREATE VIEW order_lines AS
SELECT o.tenant, o.lane, o.order_id, line.sku, line.quantity, line.unit_price,
    CASE
        WHEN capture.fulfilled IS NOT NULL THEN coalesce((capture.fulfilled ->> line.sku)::bigint, 0)
        WHEN capture.whole THEN line.quantity
    END AS fulfilled_quantity
FROM order_rows o
JOIN fact_rows root ON root.order_key = o.order_key AND root.event_version = 1
LEFT JOIN LATERAL (
    SELECT f.details -> 'fulfilled' IS NULL AS whole,
        (SELECT coalesce(jsonb_object_agg(item.sku, item.quantity), '{}')
         FROM json_to_recordset(f.details -> 'fulfilled') AS item (sku text, quantity bigint)
         HAVING f.details -> 'fulfilled' IS NOT NULL) AS fulfilled
    FROM fact_rows f WHERE f.order_key = o.order_key AND f.captured IS NOT NULL
    LIMIT 1
) capture ON true
CROSS JOIN json_to_recordset(root.details -> 'lines')
    AS line (sku text, quantity bigint, unit_price bigint);

CREATE VIEW order_events AS
SELECT o.tenant, o.lane, o.order_id, f.event_version AS version, f.action AS edge,
    f.from_state, f.state AS to_state, f.operation_id,
    instant(f.at) AS at, instant(f.recorded_at) AS recorded_at
FROM order_rows o JOIN fact_rows f USING (order_key)
WHERE f.event_version IS NOT NULL;

CREATE VIEW operation_facts AS
SELECT tenant, lane, operation_id, named_order AS order_id, action, status, reason, winner,
    error_class, kafka_partition, kafka_offset, instant(recorded_at) AS recorded_at,
    instant(at) AS at, detail, from_state, state, version, courier_id, sequence, metadata,
    operation_key
FROM (
    SELECT f.*, o.order_id AS named_order FROM fact_rows f JOIN order_rows o USING (order_key)
    UNION ALL
    SELECT f.*, f.order_id FROM fact_rows f WHERE f.order_key IS NULL
) named;

CREATE VIEW pending_operations AS
SELECT tenant, lane, operation_id, order_id, action, status, reason, error_class, detail,
    kafka_partition, kafka_offset, instant(recorded_at) AS recorded_at,
    instant(wait_until) AS wait_until
FROM (SELECT * FROM pending_rows) p;

CREATE VIEW capacity_entries AS
SELECT o.tenant, o.lane, o.order_id, f.operation_id, 'merchant' AS kind,
    o.merchant_id AS resource_id, f.merchant_delta AS delta, instant(f.at) AS at
FROM order_rows o JOIN fact_rows f USING (order_key) WHERE f.merchant_delta <> 0
UNION ALL
SELECT o.tenant, o.lane, o.order_id, f.operation_id, 'courier',
    f.courier_id, f.courier_delta, instant(f.at)
FROM order_rows o JOIN fact_rows f USING (order_key) WHERE f.courier_delta <> 0;

CREATE VIEW merchants AS
SELECT tenant, lane, resource_id AS merchant_id, capacity, reserved + occupied AS in_use,
    reserved, occupied
FROM (SELECT * FROM resource_rows) r WHERE kind = 'merchant';

CREATE VIEW couriers AS
SELECT tenant, lane, resource_id AS courier_id, capacity,
    reserved + committed + occupied AS in_use, reserved AS proposed, committed, occupied,
    CASE
        WHEN capacity = 0 THEN 'off_shift'
        WHEN reserved + committed + occupied >= capacity THEN 'busy'
        ELSE 'available'
    END AS availability
FROM (SELECT * FROM resource_rows) r WHERE kind = 'courier';

CREATE VIEW deliveries AS
SELECT o.tenant, o.lane, o.order_id, f.attempt, f.courier_id,
    graph.assignment, graph.trip, graph.leg, graph.pickup_stop, graph.dropoff_stop,
    CASE
        WHEN graph.stage = 'released' THEN 'open'
        WHEN o.payment_status IN ('captured', 'settled') THEN 'settled'
        WHEN o.payment_status = 'reversed_terminal' THEN 'reversed_terminal'
        ELSE 'open'
    END AS financial_outcome
FROM order_rows o JOIN fact_rows f USING (order_key)
JOIN (VALUES
    ('proposed', 'proposed', 'proposed', 'pending', 'pending', 'pending'),
    ('committed', 'committed', 'active', 'pending', 'pending', 'pending'),
    ('arrived', 'committed', 'active', 'pending', 'arrived', 'pending'),
    ('picked_up', 'committed', 'active', 'picked_up', 'completed', 'pending'),
    ('in_delivery', 'committed', 'in_delivery', 'in_delivery', 'completed', 'pending'),
    ('delivered', 'completed', 'completed', 'delivered', 'completed', 'completed'),
    ('released', 'released', 'released', 'released', 'cancelled', 'cancelled')
) AS graph (stage, assignment, trip, leg, pickup_stop, dropoff_stop)
    ON graph.stage = coalesce(CASE WHEN f.attempt = o.attempt THEN o.delivery END, 'released')
WHERE f.attempt IS NOT NULL;

CREATE VIEW settlements AS
SELECT o.tenant, o.lane, o.order_id, o.currency, f.to_merchant AS merchant_amount,
    f.to_courier AS courier_amount, f.to_platform AS platform_amount,
    instant(f.at) AS at, instant(f.recorded_at) AS recorded_at, o.merchant_id, f.courier_id
FROM order_rows o JOIN fact_rows f USING (order_key)
WHERE f.to_merchant IS NOT NULL;

CREATE VIEW dead_letters AS
SELECT kafka_partition, kafka_offset, reason, key, value, detail,
    instant(recorded_at) AS recorded_at, generation
FROM (SELECT * FROM dead_letter_rows) d;
