-- Each merchant and courier has slot counts that match its orders and its capacity entries.
-- `resource_key` is the partition and sequence of the first fact that changed the resource. That
-- fact can have been archived, if it precedes an ARCHIVE record.
-- Citus loses the column list of an inlined WITH query, so the first SELECT names the columns.
WITH parts AS (
    SELECT tenant, lane, kind, resource_id, 1 AS row_count,
        ARRAY[reserved, committed, occupied] AS stored_slots, CAST(NULL AS text) AS order_slots,
        0 AS entry_sum, capacity, CAST(NULL AS bigint[]) AS set_capacity,
        ARRAY[resource_key, kafka_partition] AS resource_key, CAST(NULL AS bigint) AS fact_key
    FROM resource_rows r WHERE {resources}
    UNION ALL
    SELECT tenant, lane, 'merchant', merchant_id, 0, NULL, merchant_slot, 0, NULL, NULL, NULL, NULL
    FROM order_rows o WHERE merchant_slot IS NOT NULL AND {order_lanes}
    UNION ALL
    SELECT tenant, lane, 'courier', courier_id, 0, NULL, delivery, 0, NULL, NULL, NULL, NULL
    FROM order_rows o WHERE delivery <> 'delivered' AND {order_lanes}
    UNION ALL
    SELECT o.tenant, o.lane, 'merchant', o.merchant_id, 0, NULL, NULL, f.merchant_delta, NULL, NULL,
        NULL, {fact_key}
    FROM fact_rows f JOIN order_rows o USING (order_key)
    WHERE f.merchant_delta IS NOT NULL AND {order_lanes}
    UNION ALL
    SELECT tenant, lane, CASE action WHEN 'SET-MERCHANT' THEN 'merchant' ELSE 'courier' END,
        CASE action WHEN 'SET-MERCHANT' THEN details ->> 'merchant_id' ELSE courier_id END,
        0, NULL, NULL, courier_delta, NULL,
        CASE WHEN order_key IS NULL THEN ARRAY[
            sequence, CAST(substring(details ->> 'capacity' FROM '^[0-9]{{1,18}}$') AS bigint)
        ] END,
        NULL, {fact_key}
    FROM fact_rows f
    WHERE (courier_delta <> 0 OR action IN ('SET-MERCHANT', 'SET-COURIER') AND status = 'applied')
        AND {fact_lanes}
), totals AS (
    SELECT tenant, lane, kind, resource_id, sum(row_count) AS row_count,
        max(stored_slots) AS stored_slots,
        CAST(ARRAY[
            count(*) FILTER (WHERE order_slots IN ('reserved', 'proposed')),
            count(*) FILTER (WHERE order_slots IN ('committed', 'arrived')),
            count(*) FILTER (WHERE order_slots IN ('occupied', 'picked_up', 'in_delivery'))
        ] AS integer[]) AS order_slots,
        coalesce(sum(entry_sum), 0) AS entry_sum, max(capacity) AS capacity,
        (max(set_capacity))[2] AS set_capacity,
        (max(resource_key))[1] AS resource_key, (max(resource_key))[2] AS kafka_partition,
        min(fact_key) AS first_fact_key
    FROM parts GROUP BY tenant, lane, kind, resource_id
)
SELECT 'in_use' AS rule, tenant, lane, NULL AS order_id, resource_id AS name, problem
FROM totals LEFT JOIN (
    SELECT * FROM (SELECT kafka_partition, tenant, lane FROM archived_lane_rows) lanes JOIN (
        SELECT kafka_partition, max({fact_key}) AS last_archive_key
        FROM archive_rows f WHERE order_count > 0 GROUP BY kafka_partition
    ) archives USING (kafka_partition)
) archived_lanes USING (kafka_partition, tenant, lane), LATERAL (SELECT CASE
    WHEN row_count = 0 THEN format('the %s has no row', kind)
    WHEN kafka_partition <> resource_key >> {sequence_bits}
        THEN format('kafka_partition %s does not match resource_key %s', kafka_partition,
            resource_key)
    WHEN stored_slots <> order_slots
        THEN format('the %s has slot counts %s (reserved, committed, occupied); its orders hold %s',
            kind, stored_slots, order_slots)
    WHEN entry_sum <> stored_slots[2] + stored_slots[3]
        + CASE kind WHEN 'merchant' THEN stored_slots[1] ELSE 0 END
        THEN format('the %s has slot counts %s; its capacity entries sum to %s',
            kind, stored_slots, entry_sum)
    WHEN capacity IS DISTINCT FROM set_capacity
        THEN format('the %s has capacity %L, but the last capacity set is %L', kind, capacity,
            set_capacity)
    WHEN resource_key IS DISTINCT FROM first_fact_key
        AND (last_archive_key IS NULL OR resource_key >= least(first_fact_key, last_archive_key))
        THEN format('the %s has resource_key %s, but its first fact has key %s', kind,
            resource_key, first_fact_key)
END AS problem) checked
WHERE problem IS NOT NULL
