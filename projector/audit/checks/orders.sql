-- Each order's row equals the aggregate of its facts. `check_ledger` checks the order's terms.
WITH summed AS (
    SELECT order_key,
        max(event_version) AS version,
        max(at) FILTER (WHERE event_version = 1) AS created_at, max(recorded_at) AS recorded_at,
        count(attempt) AS attempts, coalesce(max(attempt), 0) AS last_attempt,
        coalesce(sum(merchant_delta), 0) AS merchant_entries,
        coalesce(sum(courier_delta), 0) AS courier_entries,
        max(ARRAY[to_char(attempt, '0000000000'), courier_id])
            FILTER (WHERE attempt IS NOT NULL) AS last_allocation
    FROM fact_rows f WHERE order_key IS NOT NULL AND {facts} GROUP BY order_key
)
SELECT checked.rule, o.tenant, o.lane, o.order_id, o.order_id AS name, checked.problem
FROM order_rows o
LEFT JOIN summed s USING (order_key)
LEFT JOIN fact_rows last ON (last.order_key, last.event_version) = (o.order_key, o.version)
LEFT JOIN json_to_recordset(CAST(:resource_states AS json)) AS resource_state (
    lifecycle text, state text, active boolean, merchant_slot text, delivery text,
    payment_status text
) ON (resource_state.lifecycle, resource_state.state, resource_state.active,
        resource_state.merchant_slot, resource_state.delivery, resource_state.payment_status)
    = (o.lifecycle, o.state, o.active, coalesce(o.merchant_slot, ''), coalesce(o.delivery, ''),
        coalesce(o.payment_status, ''))
CROSS JOIN LATERAL (VALUES
    ('order_row', CASE
        WHEN o.kafka_partition <> o.order_key >> {sequence_bits}
            THEN format('kafka_partition %s does not match order_key %s', o.kafka_partition,
                o.order_key)
        WHEN s.version IS NULL THEN 'the order has no event'
        WHEN (s.version, last.state, last.at) IS DISTINCT FROM (o.version, o.state, o.updated_at)
            THEN format('(state, version, updated_at) is %s, but the last event has %s',
                (o.state, o.version, o.updated_at), (last.state, s.version, last.at))
        WHEN o.created_at IS DISTINCT FROM s.created_at
            THEN format('created_at is %s, but the first event has %s', o.created_at, s.created_at)
        -- The first condition skips the subqueries for most orders. `replay` checks resumed orders.
        WHEN ((o.entered_at, o.entered_at) <> (last.recorded_at, s.recorded_at)
                OR last.from_state = last.state)
            AND o.entered_at <> ALL (CAST(({event_log_times}) AS bigint[]))
            AND o.order_key NOT IN ({parked_orders})
            THEN format('entered_at %s is not the log time of the last state entry', o.entered_at)
        -- Null is always valid, because a replacement can add a timeout during a stage.
        WHEN o.stage_entered_at IS NULL THEN NULL
        WHEN o.delivery IS NULL
            OR o.stage_entered_at <> ALL (CAST(({stage_log_times}) AS bigint[]))
                AND o.order_key NOT IN ({parked_orders})
            THEN format('stage_entered_at %s is not the start of delivery stage %s',
                o.stage_entered_at, coalesce(o.delivery, 'none'))
    END),
    ('capacity_entries', CASE
        WHEN s.merchant_entries <> num_nonnulls(o.merchant_slot)
            THEN format('the merchant entries sum to %s, but merchant_slot is %L',
                s.merchant_entries, o.merchant_slot)
        WHEN s.courier_entries <> CASE
            WHEN o.delivery IN ('committed', 'arrived', 'picked_up', 'in_delivery') THEN 1 ELSE 0 END
            THEN format('the courier entries sum to %s, but delivery is %L',
                s.courier_entries, o.delivery)
    END),
    ('delivery', CASE
        WHEN resource_state.state IS NULL
            THEN format('merchant_slot %s, delivery %s and payment_status %s are invalid '
                'for %s order in state %s',
                coalesce(o.merchant_slot, 'none'), coalesce(o.delivery, 'none'), o.payment_status,
                CASE WHEN o.active THEN 'an active' ELSE 'a finished' END, o.state)
        WHEN (s.attempts, s.last_attempt) <> (o.attempt, o.attempt)
            THEN format('attempt is %s, but the order has %s allocations', o.attempt, s.attempts)
        WHEN num_nulls(o.delivery, o.courier_id) = 1 OR o.courier_id IS DISTINCT FROM
            CASE WHEN o.delivery IS NOT NULL THEN s.last_allocation[2] END
            THEN format('courier_id %L does not match the allocation of attempt %s', o.courier_id,
                o.attempt)
    END)
) AS checked (rule, problem)
WHERE {orders} AND checked.problem IS NOT NULL
