-- Each active order has one row in `open_order_rows`, and each attempt has one in
-- `allocation_rows`. A row whose order does not exist is reported only if nothing is filtered.
SELECT rule, o.tenant, o.lane, o.order_id,
    coalesce(o.order_id, format('order_key %s', order_key)) AS name, problem
FROM (
    SELECT 'open_order' AS rule, order_key,
        format('open_order_rows has (state, entered_at, queue, queue_time, deadline, activate_at) '
            '%s, expected %s',
            coalesce(stored.content, 'no row'), coalesce(expected.content, 'no row')) AS problem
    FROM (
        SELECT order_key, kafka_partition,
            CAST((state, entered_at, queue, queue_time, deadline, activate_at) AS text) AS content
        FROM open_order_rows
    ) stored
    FULL JOIN (
        SELECT order_key, kafka_partition,
            CAST((state, entered_at, queue, queue_time, deadline, activate_at) AS text) AS content
        FROM ({expected_open_orders}) expected_rows
    ) expected USING (order_key, kafka_partition)
    WHERE stored.content IS DISTINCT FROM expected.content
    UNION ALL
    SELECT 'allocation', order_key,
        format('allocation_rows has (lane, courier_id) %s for attempt %s, expected %s',
            coalesce(stored.content, 'no row'), attempt, coalesce(expected.content, 'no row'))
    FROM (
        SELECT order_key, attempt, kafka_partition, CAST((lane, courier_id) AS text) AS content
        FROM allocation_rows a WHERE {allocations}
    ) stored
    FULL JOIN (
        SELECT order_key, attempt, kafka_partition, CAST((lane, courier_id) AS text) AS content
        FROM fact_rows f WHERE attempt IS NOT NULL AND {facts}
    ) expected USING (order_key, attempt, kafka_partition)
    WHERE stored.content IS DISTINCT FROM expected.content
) checked LEFT JOIN order_rows o USING (order_key)
WHERE {orders}
