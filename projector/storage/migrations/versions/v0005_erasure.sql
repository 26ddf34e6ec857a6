CREATE TABLE erased_fact_rows (
    operation_key uuid,
    order_key bigint,
    kafka_partition smallint,
    PRIMARY KEY (operation_key, kafka_partition)
);
CREATE INDEX erased_facts_by_order ON erased_fact_rows (order_key) WHERE order_key IS NOT NULL;

CREATE TABLE erased_dead_letter_rows (
    kafka_partition smallint,
    generation smallint,
    kafka_offset bigint,
    PRIMARY KEY (kafka_partition, generation, kafka_offset)
);
