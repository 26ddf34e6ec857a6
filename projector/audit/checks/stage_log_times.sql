-- This subquery returns the possible values of a non-null `o.stage_entered_at` if order `o` was
-- never resumed. A fact does not store its delivery stage, so any edge of the current attempt can
-- have started a stage other than `proposed`.
SELECT coalesce(array_agg(newest_record[3]), '{{NULL}}') FROM ({order_history}) history
WHERE last_attempt = o.attempt AND CASE o.delivery
    WHEN 'proposed' THEN attempt IS NOT NULL
    ELSE event_version IS NOT NULL AND NOT is_money_action
END
