-- Each fact has only the event and the effects that its status allows.
SELECT 'fact_pairing' AS rule, tenant, lane, order_id, operation_id AS name, problem
FROM (
    SELECT f.tenant, f.lane, coalesce(o.order_id, f.order_id) AS order_id, f.operation_id,
        CASE
            WHEN f.status NOT IN ('applied', 'stale', 'rejected')
                THEN format('status %s is not final', f.status)
            WHEN f.order_key IS NOT NULL AND (o.tenant, o.lane) IS DISTINCT FROM (f.tenant, f.lane)
                THEN format('order_key %s has no row in this tenant and lane', f.order_key)
            WHEN f.event_version = 1 AND f.order_id IS DISTINCT FROM o.order_id
                THEN format('the creating fact has order_id %L, but the order row has %L',
                    f.order_id, o.order_id)
            WHEN f.order_id IS NOT NULL AND f.order_key IS NOT NULL
                AND f.event_version IS DISTINCT FROM 1
                THEN 'the fact has both order_id and order_key, but event_version is not 1'
            WHEN f.order_key IS NULL AND f.order_adjusted IS NOT NULL
                THEN format('order_adjusted is %s, but the fact has no order', f.order_adjusted)
            WHEN f.status <> 'applied' THEN CASE
                WHEN num_nonnulls(f.event_version, f.attempt, f.merchant_delta, f.courier_delta,
                    f.postings, f.posted_at, f.posted_merchant, f.posted_courier, f.terms,
                    f.is_capture, f.is_settlement, f.currency, f.payout_id) > 0
                    THEN format('status is %s, but the fact has an event or an effect', f.status)
                WHEN f.status = 'stale' AND NOT EXISTS (
                    SELECT FROM fact_rows w WHERE w.order_key = f.order_key
                        AND w.operation_id = f.winner AND w.event_version IS NOT NULL
                ) THEN format('winner %L is not an event of this order', f.winner)
            END
            WHEN (f.is_money_action OR f.is_never_event) AND num_nonnulls(
                f.merchant_delta, f.is_capture, f.is_settlement,
                CASE WHEN f.action <> 'ALLOCATE' THEN coalesce(f.attempt, f.courier_delta) END
            ) > 0 THEN format('the fact has an effect that is invalid for action %s', f.action)
            WHEN f.is_never_event THEN CASE
                WHEN f.event_version IS NOT NULL
                    THEN format('action %s is not an edge, but event_version is %s', f.action,
                        f.event_version)
            END
            -- Before rules version 3, a refund is no event, and has the previous event's version.
            WHEN f.action = 'REFUND' AND f.event_version IS NULL AND EXISTS (
                SELECT FROM fact_rows e
                WHERE (e.order_key, e.event_version) = (f.order_key, f.version)
            ) THEN NULL
            WHEN f.event_version IS NULL OR f.order_key IS NULL
                THEN format('applied action %s has no event_version or order_key', f.action)
            WHEN f.event_version IS DISTINCT FROM f.version
                THEN format('the fact has event_version %s, expected %s', f.event_version, f.version)
        END AS problem
    FROM (
        SELECT *, {is_money_action} AS is_money_action,
            action IN ('ALLOCATE', 'SET-MERCHANT', 'SET-COURIER')
                OR action IN ('PAYOUT', 'PAYOUT-FAILED', 'PAY-IN') AND order_key IS NULL
                AS is_never_event
        FROM fact_rows f WHERE {facts}
    ) f LEFT JOIN order_rows o USING (order_key)
) checked
WHERE problem IS NOT NULL
UNION ALL
SELECT 'fact_pairing', p.tenant, p.lane, p.order_id, p.operation_id,
    'the operation has both a pending row and a fact'
FROM pending_rows p JOIN fact_rows f USING (operation_key, kafka_partition)
WHERE {pending}
