-- The offset in the source topic. It is updated in the transaction that writes the rows.
CREATE TABLE IF NOT EXISTS progress (
    kafka_partition int PRIMARY KEY,
    next_offset bigint NOT NULL DEFAULT 0,
    decisions bigint NOT NULL DEFAULT 0
);
INSERT INTO progress VALUES (0), (1) ON CONFLICT DO NOTHING;
