-- Flink's JDBC sink repeats rows after a recovery, so each append-only table needs a unique key.
-- The key starts with the order id and replaces that index, so the number of indexes is unchanged.
DROP INDEX IF EXISTS order_lines_by_order, order_events_by_order, ledger_entries_by_order,
    capacity_entries_by_order, settlements_by_order;
CREATE UNIQUE INDEX IF NOT EXISTS order_lines_key ON order_lines (order_id, lane, tenant, sku);
CREATE UNIQUE INDEX IF NOT EXISTS order_events_key ON order_events (order_id, version, lane, tenant);
CREATE UNIQUE INDEX IF NOT EXISTS ledger_entries_key
    ON ledger_entries (order_id, operation_id, ordinal, lane, tenant);
CREATE UNIQUE INDEX IF NOT EXISTS capacity_entries_key
    ON capacity_entries (order_id, operation_id, lane, tenant);
CREATE UNIQUE INDEX IF NOT EXISTS settlements_key ON settlements (order_id, lane, tenant);
