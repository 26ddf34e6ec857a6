-- This subquery returns the key of each order that has ever had a parked operation. Only these
-- orders can have been resumed.
SELECT order_key FROM fact_rows WHERE error_class IS NOT NULL AND order_key IS NOT NULL
UNION
SELECT order_key FROM order_rows JOIN (
    SELECT tenant, lane, order_id FROM fact_rows
    WHERE error_class IS NOT NULL AND order_id IS NOT NULL
    UNION ALL
    SELECT tenant, lane, order_id FROM pending_rows WHERE error_class IS NOT NULL
) parked USING (tenant, lane, order_id)
