-- This query returns the facts that have or should have a money effect, each with its rows of
-- `ledger_entries`. The columns are the fields of `MoneyFact`.
SELECT f.order_key, f.kafka_partition, tenant, lane, operation_id, f.action, f.is_applied,
    f.is_money_action, f.event_version, f.state, f.courier_id, f.details, f.postings, f.terms,
    f.posted_at IS NOT NULL, f.posted_merchant, f.posted_courier, f.currency, f.payout_id,
    f.is_capture, f.is_settlement, f.order_captured, f.order_refunded, f.order_adjusted,
    -- Only the postings of an ADJUST store the courier that its decision names.
    CASE WHEN f.action = 'ADJUST' THEN (
        SELECT max(allocation.courier_id) FROM fact_rows allocation
        WHERE allocation.order_key = f.order_key AND allocation.event_version IS NULL
            AND allocation.attempt IS NOT NULL AND allocation.courier_id = f.posted_courier
    ) END,
    CASE WHEN f.action = 'PAYOUT-FAILED' THEN (
        SELECT ARRAY[CAST(payout.details AS text), payout.courier_id] FROM fact_rows payout
        WHERE (payout.payout_id, payout.lane, payout.tenant, payout.action)
            = (f.payout_id, f.lane, f.tenant, 'PAYOUT')
        LIMIT 1
    ) END,
    e.entries, e.order_id, e.currency, e.historical,
    e.posted_at IS NOT DISTINCT FROM instant(f.posted_at)
FROM (
    SELECT order_key, kafka_partition, sequence, tenant, lane, operation_id, action,
        status = 'applied' AS is_applied, {is_money_action} AS is_money_action,
        event_version, state, courier_id, CAST(details AS text) AS details,
        CAST(postings AS text) AS postings, CAST(terms AS text) AS terms,
        posted_at, posted_merchant, posted_courier, currency, payout_id, is_capture, is_settlement,
        order_captured, order_refunded, order_adjusted
    FROM fact_rows f LEFT JOIN (
        SELECT DISTINCT order_key, true AS is_adjusted FROM fact_rows f
        WHERE order_adjusted IS NOT NULL AND {facts}
    ) adjusted_orders USING (order_key)
    WHERE {facts} AND (is_adjusted OR status = 'applied' AND (
        action = ANY(:payment_actions) OR num_nonnulls(details, postings, terms, posted_at,
            posted_merchant, posted_courier, currency, payout_id, is_capture, is_settlement) > 0
    ))
) f
-- A full join is never a nested loop, so its time is linear even if the tables have no statistics.
FULL JOIN (
    SELECT tenant, lane, operation_id, order_id, currency, historical, posted_at,
        array_agg(concat_ws(' ', ordinal, kind, account, party, amount)) AS entries
    FROM ledger_entries e WHERE {entries} AND {reads_view}
    GROUP BY operation_id, posted_at, order_id, lane, tenant, currency, historical
) e USING (tenant, lane, operation_id)
ORDER BY f.order_key, f.sequence
