ALTER TABLE pending_rows ADD metadata bytea,
    DROP CONSTRAINT pending_rows_pkey, ADD PRIMARY KEY (operation_key, kafka_partition);
DROP INDEX pending_by_order;
CREATE INDEX pending_by_order ON pending_rows (order_id, lane, tenant, status, place);

ALTER TABLE configurations ADD rules_offsets bigint[] NOT NULL DEFAULT '{}',
    ADD overdue_limits jsonb NOT NULL DEFAULT '[]';
ALTER TABLE configurations ALTER rules_offsets DROP DEFAULT, ALTER overdue_limits DROP DEFAULT;

-- The last record with a stored row approximates the last applied record.
ALTER TABLE partitions ADD last_record_offset bigint, ADD last_record_time bigint;
UPDATE partitions p SET last_record_offset = record[1], last_record_time = record[2]
FROM (
    SELECT kafka_partition, max(ARRAY[kafka_offset, recorded_at]) AS record
    FROM (
        SELECT kafka_partition, generation, kafka_offset, recorded_at FROM fact_rows
        UNION ALL
        SELECT kafka_partition, generation, kafka_offset, recorded_at FROM pending_rows
        UNION ALL
        SELECT kafka_partition, generation, kafka_offset, recorded_at FROM dead_letter_rows
    ) records JOIN partitions USING (kafka_partition, generation)
    GROUP BY kafka_partition
) last
WHERE last.kafka_partition = p.kafka_partition;

-- `replaced_rows` has no primary key, so without a replica identity every DELETE would fail if the
-- table is in a publication.
ALTER TABLE replaced_rows REPLICA IDENTITY FULL, ADD kafka_partition smallint;
ALTER TABLE replaced_rows
    ALTER kafka_partition TYPE smallint USING coalesce(
        CAST(content ->> 'kafka_partition' AS smallint),
        CAST(coalesce(content ->> 'order_key', content ->> 'resource_key') AS bigint) >> 48,
        0
    ),
    ALTER kafka_partition SET NOT NULL;

ALTER TABLE interventions ADD resume_offset bigint;
