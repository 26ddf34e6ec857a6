-- No order is active, no operation is pending, and no hold or slot is open.
SELECT checked.rule, o.tenant, o.lane, o.order_id, o.order_id AS name, checked.problem
FROM order_rows o CROSS JOIN LATERAL (VALUES
    ('active_order', CASE WHEN o.active THEN format('the order is in state %s', o.state) END),
    ('money_held', CASE WHEN o.open_hold <> 0 THEN format('open_hold is %s', o.open_hold) END),
    ('unfinished_delivery', CASE WHEN o.delivery <> 'delivered'
        THEN format('delivery attempt %s has status %s', o.attempt, o.delivery) END)
) AS checked (rule, problem)
WHERE {orders} AND checked.problem IS NOT NULL
UNION ALL
SELECT 'pending_operation', tenant, lane, order_id, operation_id,
    format('the operation is %s (%s)', status, coalesce(error_class, reason))
FROM pending_rows p WHERE {pending}
UNION ALL
SELECT 'slot_in_use', tenant, lane, NULL, resource_id,
    format('the %s has %s slots in use', kind, reserved + committed + occupied)
FROM resource_rows r WHERE {resources} AND reserved + committed + occupied <> 0
