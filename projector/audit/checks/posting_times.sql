-- In each partition, `posted_at` never decreases. A closed period therefore cannot gain an entry.
SELECT 'posting_time' AS rule, tenant, lane,
    (SELECT max(order_id) FROM order_rows o WHERE o.order_key = checked.order_key) AS order_id,
    operation_id AS name, problem
FROM (
    SELECT tenant, lane, order_key, operation_id,
        CASE
            WHEN posted_at < recorded_at
                THEN format('posted_at %s is earlier than recorded_at %s', posted_at, recorded_at)
            WHEN posted_at < lag(posted_at) OVER entries
                THEN format('posted_at %s is earlier than the previous entry (posted_at=%s)',
                    posted_at, lag(posted_at) OVER entries)
            WHEN posted_at > last_posted_at
                THEN format('posted_at %s is later than partitions.last_posted_at %s', posted_at,
                    last_posted_at)
        END AS problem
    FROM fact_rows f JOIN partitions USING (kafka_partition)
    WHERE posted_at IS NOT NULL AND {facts}
    WINDOW entries AS (PARTITION BY kafka_partition ORDER BY sequence)
) checked
WHERE problem IS NOT NULL
