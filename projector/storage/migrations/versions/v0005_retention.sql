-- The digest has 96 bits, so that a marker and its index entry take under 100 bytes.
CREATE FUNCTION order_digest(tenant text, lane text, order_id text) RETURNS bytea
LANGUAGE sql STABLE PARALLEL SAFE
RETURN substr(uuid_send(operation_key(tenant, lane, order_id)), 5);

CREATE TABLE marker_rows (
    kafka_partition smallint,
    order_digest bytea,
    PRIMARY KEY (order_digest, kafka_partition)
);

CREATE TABLE archive_rows (
    sequence bigint NOT NULL,
    recorded_at bigint NOT NULL,
    order_count integer NOT NULL,
    kafka_partition smallint,
    archive_id text,
    skipped_keys bigint[] NOT NULL,
    location text,
    PRIMARY KEY (archive_id, kafka_partition)
);
CREATE INDEX archives_by_sequence ON archive_rows (kafka_partition, sequence);

CREATE TABLE archived_balance_rows (
    entry_count bigint NOT NULL,
    first_posted_at bigint NOT NULL,
    last_posted_at bigint NOT NULL,
    kafka_partition smallint,
    historical boolean,
    tenant text,
    lane text,
    account text,
    party text,
    currency text,
    balance numeric NOT NULL,
    PRIMARY KEY (party, lane, tenant, account, currency, historical, kafka_partition)
) WITH (fillfactor = 50);

CREATE TABLE archived_lane_rows (
    order_count bigint NOT NULL,
    watermark bigint NOT NULL,
    last_entry_at bigint,
    kafka_partition smallint,
    tenant text,
    lane text,
    actions text[] NOT NULL,
    PRIMARY KEY (lane, tenant, kafka_partition)
) WITH (fillfactor = 50);

CREATE VIEW archived_balances AS
SELECT tenant, lane, account, nullif(party, '') AS party, currency, historical,
    balance AS amount, entry_count,
    instant(first_posted_at) AS first_posted_at, instant(last_posted_at) AS last_posted_at
FROM (SELECT * FROM archived_balance_rows) b;
