-- The markers and the archived balances agree with the ARCHIVE records that produced them.
-- `check_balances` compares each archived balance with `balance_rows`.
SELECT 'archive' AS rule, NULL AS tenant, NULL AS lane, NULL AS order_id,
    format('partition %s', kafka_partition) AS name, problem
FROM (
    SELECT kafka_partition, sum(order_count) AS order_count, max(sequence) AS last_sequence
    FROM archive_rows GROUP BY kafka_partition
) a
FULL JOIN (
    SELECT kafka_partition, count(*) AS marker_count,
        count(*) FILTER (WHERE length(order_digest) <> 12) AS invalid_count
    FROM marker_rows WHERE {is_unfiltered} GROUP BY kafka_partition
) m USING (kafka_partition)
FULL JOIN (
    SELECT kafka_partition, sum(order_count) AS order_count
    FROM archived_lane_rows GROUP BY kafka_partition
) l USING (kafka_partition)
LEFT JOIN partitions p USING (kafka_partition),
LATERAL (SELECT CASE
    WHEN coalesce(m.marker_count, 0) <> coalesce(a.order_count, 0)
        THEN format('marker_rows has %s rows, but archive_rows.order_count sums to %s',
            coalesce(m.marker_count, 0), coalesce(a.order_count, 0))
    WHEN coalesce(m.marker_count, 0) <> coalesce(l.order_count, 0)
        THEN format('marker_rows has %s rows, but archived_lane_rows.order_count sums to %s',
            coalesce(m.marker_count, 0), coalesce(l.order_count, 0))
    WHEN m.invalid_count > 0
        THEN format('%s values of marker_rows.order_digest are not 12 bytes long', m.invalid_count)
    WHEN a.last_sequence > coalesce(p.last_sequence, 0)
        THEN format('archive_rows has sequence %s, but partitions.last_sequence is %s',
            a.last_sequence, coalesce(p.last_sequence, 0))
END AS problem) checked
WHERE {is_unfiltered} AND problem IS NOT NULL
UNION ALL
-- The first condition avoids computing the digests in a namespace that has no markers.
SELECT 'archive', tenant, lane, order_id, name, format('the order has both a marker and %s', kind)
FROM (
    SELECT kafka_partition, tenant, lane, order_id, order_id AS name, 'a row' AS kind
    FROM order_rows o WHERE {orders}
    UNION ALL
    SELECT kafka_partition, tenant, lane, order_id, operation_id, 'a pending operation'
    FROM pending_rows p WHERE order_id IS NOT NULL AND {pending}
) stored
WHERE EXISTS (SELECT FROM marker_rows) AND EXISTS (
    SELECT FROM marker_rows m WHERE (m.order_digest, m.kafka_partition)
        = (order_digest(stored.tenant, stored.lane, stored.order_id), stored.kafka_partition)
    OFFSET 0
)
UNION ALL
-- Each archived transfer has two entries, which sum to zero.
SELECT 'archived_balance', tenant, lane, NULL, currency,
    format('archived_balance_rows sums to %s in %s entries (%s%s, partition %s), '
        'expected 0 in an even number of entries', sum(balance), sum(entry_count),
        CASE WHEN historical THEN 'historical ' END, currency, kafka_partition)
FROM archived_balance_rows r WHERE {resources}
GROUP BY kafka_partition, tenant, lane, currency, historical
HAVING sum(balance) <> 0 OR mod(sum(entry_count), 2) <> 0
UNION ALL
SELECT 'archived_balance', tenant, lane, NULL, coalesce(nullif(party, ''), account), problem
FROM archived_balance_rows r
LEFT JOIN archived_lane_rows l USING (lane, tenant, kafka_partition)
LEFT JOIN partitions p USING (kafka_partition),
LATERAL (SELECT CASE
    WHEN l.order_count IS NULL
        THEN format('the lane has an archived balance in partition %s, but no row in '
            'archived_lane_rows', kafka_partition)
    WHEN r.entry_count < 1
        THEN format('archived_balance_rows.entry_count is %s, expected at least 1', r.entry_count)
    WHEN r.first_posted_at NOT BETWEEN 1 AND r.last_posted_at
        OR r.entry_count = 1 AND r.first_posted_at <> r.last_posted_at
        THEN format('archived_balance_rows has first_posted_at %s and last_posted_at %s '
            'for %s entries', r.first_posted_at, r.last_posted_at, r.entry_count)
    WHEN r.last_posted_at > p.last_posted_at
        THEN format('archived_balance_rows.last_posted_at %s is later than '
            'partitions.last_posted_at %s', r.last_posted_at, p.last_posted_at)
END AS problem) checked
WHERE {resources} AND problem IS NOT NULL
