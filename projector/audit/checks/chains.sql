-- Each event is a valid transition from the previous event of its order.
SELECT 'event_chain' AS rule, tenant, lane, order_id, operation_id AS name, problem
FROM (
    SELECT o.tenant, o.lane, o.order_id, e.operation_id,
        CASE
            WHEN e.event_version <> coalesce(e.previous_version, 0) + 1
                THEN format('event_version %s is not consecutive: the previous event_version is %s',
                    e.event_version, coalesce(e.previous_version, 0))
            WHEN e.from_state IS DISTINCT FROM e.previous_state
                THEN format('event %s has from_state %s, but the previous state is %s',
                    e.event_version, coalesce(e.from_state, 'NULL'),
                    coalesce(e.previous_state, 'NULL'))
            WHEN transition.edge IS NULL AND (e.is_money_action AND e.state = e.from_state) IS NOT TRUE
                THEN format('edge %s has no transition from state %s to state %s',
                    e.action, e.from_state, e.state)
            -- An event does not inherit a time that is more than 5 minutes ahead of its record.
            WHEN e.at < e.previous_at
                AND e.previous_at <= greatest(e.recorded_at + 300000000, o.activate_at)
                THEN format('event %s has at=%s, earlier than the previous event (at=%s)',
                    e.event_version, e.at, e.previous_at)
        END AS problem
    FROM (
        SELECT order_key, operation_id, action, from_state, state, event_version, at, recorded_at,
            {is_money_action} AS is_money_action,
            lag(event_version) OVER chain AS previous_version,
            lag(state) OVER chain AS previous_state,
            lag(at) OVER chain AS previous_at
        FROM fact_rows f WHERE event_version IS NOT NULL AND {facts}
        WINDOW chain AS (PARTITION BY order_key ORDER BY event_version)
    ) e
    JOIN order_rows o USING (order_key)
    LEFT JOIN json_to_recordset(CAST(:transitions AS json))
        AS transition (lifecycle text, edge text, source text, target text)
        ON (transition.lifecycle, transition.edge, transition.source, transition.target)
            = (o.lifecycle, e.action, coalesce(e.from_state, ''), e.state)
) checked
WHERE problem IS NOT NULL
