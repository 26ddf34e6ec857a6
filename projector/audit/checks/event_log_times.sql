-- This subquery returns the possible values of `o.entered_at` if order `o` was never resumed.
-- A stationary edge leaves `entered_at` unchanged. If a lifecycle replacement turned a self-loop
-- into a stationary edge or back, an event of that edge may or may not have set `entered_at`.
SELECT coalesce(array_agg(log_time), '{{NULL}}')
FROM (
    SELECT event_version,
        max(event_version) FILTER (WHERE (loop_key = ANY(:stationary_edges)) IS NOT TRUE) OVER ()
            AS last_entry_version,
        CASE
            -- The offsets of a replaced log cannot be compared with `rules_offsets`.
            WHEN kafka_partition IN (
                SELECT kafka_partition FROM interventions WHERE decisions_replaced
            ) THEN ARRAY[recorded_at, max(newest_record[3]) OVER events]
            -- Rules version 1 uses the operation's own record, even if the operation waited.
            ELSE ARRAY[greatest(
                (max(ARRAY[event_version, recorded_at])
                    FILTER (WHERE newest_record[2] >= rules_offsets[1] IS NOT TRUE) OVER events)[2],
                max(newest_record[3])
                    FILTER (WHERE newest_record[2] >= rules_offsets[1]) OVER events
            )]
        END AS log_times
    FROM ({order_history}) history LEFT JOIN configurations USING (kafka_partition)
    WHERE event_version IS NOT NULL AND NOT is_money_action
        AND (loop_key = ANY(:stationary_edges) AND loop_key <> ALL(:self_loops)) IS NOT TRUE
    WINDOW events AS (ORDER BY event_version)
) entries, unnest(log_times) AS log_time
WHERE event_version >= last_entry_version
