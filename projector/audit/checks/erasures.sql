-- Each erased fact and dead letter exists, and has no personal data. `check_ledger` derives an
-- order's personal columns from its facts, and `replay` matches each erasure with its ERASE record.
SELECT 'erasure' AS rule, f.tenant, f.lane,
    coalesce(f.order_id, (
        SELECT max(order_id) FROM order_rows o
        WHERE (o.order_key, o.kafka_partition) = (f.order_key, f.kafka_partition)
    )) AS order_id,
    coalesce(f.operation_id, format('operation_key %s', operation_key)) AS name, problem
FROM erased_fact_rows e LEFT JOIN fact_rows f USING (operation_key, kafka_partition),
LATERAL (SELECT CASE
    WHEN f.operation_id IS NULL
        THEN format('erased_fact_rows has a row in partition %s that has no fact', kafka_partition)
    WHEN e.order_key IS DISTINCT FROM f.order_key
        THEN format('erased_fact_rows has order_key %L, expected %L', e.order_key, f.order_key)
    WHEN f.metadata IS NOT NULL OR concat(f.details, f.terms) ~ :personal_key_pattern
        OR f.status <> 'applied' AND f.detail IS DISTINCT FROM :erased_detail
        THEN 'the fact is erased, but has personal data in metadata, details, terms or detail'
END AS problem) checked
WHERE {facts} AND problem IS NOT NULL
UNION ALL
SELECT 'erasure', NULL, NULL, NULL, format('partition %s', kafka_partition),
    format('the dead letter at offset %s of generation %s is erased, but %s', kafka_offset,
        generation, problem)
FROM erased_dead_letter_rows
LEFT JOIN dead_letter_rows d USING (kafka_partition, generation, kafka_offset),
LATERAL (SELECT CASE
    WHEN d.reason IS NULL THEN 'has no row'
    WHEN num_nonnulls(d.key, d.value) > 0 OR d.detail <> :erased_detail
        THEN 'has a key, a value or a detail'
END AS problem) checked
WHERE {is_unfiltered} AND problem IS NOT NULL
