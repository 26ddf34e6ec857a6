-- Each effect is stored on the fact that caused the effect: after every applied fact, the order's
-- resource state is valid for its lifecycle state. The check ignores the effects that edges
-- declare, because a lifecycle replacement can change the declarations and remove the old file. An
-- error propagates to the order's later facts, so only the first invalid fact is reported.
SELECT DISTINCT ON (order_key)
    'fact_effects' AS rule, tenant, lane, order_id, operation_id AS name, problem
FROM (
    SELECT order_key, f.sequence, o.tenant, o.lane, o.order_id, f.operation_id,
        CASE
            WHEN f.attempt IS DISTINCT FROM CASE WHEN f.action = 'ALLOCATE' THEN f.allocations END
                THEN format('the fact has attempt %s after %s allocations', f.attempt, f.allocations)
            WHEN allowed.state IS NULL
                THEN format('the effects up to this fact are impossible in state %s: '
                    'captures=%s settlements=%s merchant_slots=%s courier_slots=%s',
                    f.state, f.captures, f.settlements, f.merchant_slots, f.courier_slots)
        END AS problem
    FROM (
        SELECT order_key, sequence, operation_id, action, state, attempt,
            count(*) FILTER (WHERE action = 'ALLOCATE') OVER history AS allocations,
            count(is_capture) OVER history AS captures,
            -- Closing charges settle without a capture effect, in a state that has neither.
            count(is_settlement) FILTER (WHERE terms IS NULL OR is_capture) OVER history
                AS settlements,
            coalesce(sum(merchant_delta) OVER history, 0) AS merchant_slots,
            coalesce(sum(courier_delta) OVER history, 0) AS courier_slots
        FROM fact_rows f WHERE status = 'applied' AND order_key IS NOT NULL AND {facts}
        WINDOW history AS (PARTITION BY order_key ORDER BY sequence ROWS UNBOUNDED PRECEDING)
    ) f
    JOIN order_rows o USING (order_key)
    LEFT JOIN (
        SELECT DISTINCT lifecycle, state,
            CAST(payment_status IN ('captured', 'settled') AS integer) AS captures,
            CAST(payment_status = 'settled' AS integer) AS settlements,
            num_nonnulls(nullif(merchant_slot, '')) AS merchant_slots,
            CAST(delivery NOT IN ('', 'proposed', 'delivered') AS integer) AS courier_slots
        FROM json_to_recordset(CAST(:resource_states AS json)) AS resource_state (
            lifecycle text, state text, merchant_slot text, delivery text, payment_status text
        )
    ) allowed
        ON (allowed.lifecycle, allowed.state, allowed.captures, allowed.settlements,
                allowed.merchant_slots, allowed.courier_slots)
            = (o.lifecycle, f.state, f.captures, f.settlements, f.merchant_slots, f.courier_slots)
) checked
WHERE problem IS NOT NULL
ORDER BY order_key, sequence
