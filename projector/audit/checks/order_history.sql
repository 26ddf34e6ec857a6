-- This subquery returns the facts of order `o`. An operation is applied while the newest record
-- with a fact of its order is processed. If the operation waited, that record is later than the
-- operation's own record.
SELECT kafka_partition, event_version, attempt, recorded_at, {is_money_action} AS is_money_action,
    CASE WHEN from_state = state THEN concat_ws(' ', o.lifecycle, action, state) END AS loop_key,
    max(attempt) OVER earlier_facts AS last_attempt,
    max(ARRAY[generation, kafka_offset, recorded_at]) OVER earlier_facts AS newest_record
FROM fact_rows WHERE order_key = o.order_key
WINDOW earlier_facts AS (ORDER BY sequence)
