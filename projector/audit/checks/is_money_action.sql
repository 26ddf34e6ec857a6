-- This condition holds for an applied AMEND, ADJUST or REFUND. An edge can have one of the first
-- two names, but an edge has `details` only if it creates or settles the order. An erasure can
-- empty the `details` of an AMEND, which then still has `terms`.
(action = 'REFUND' OR action IN ('AMEND', 'ADJUST') AND coalesce(
    from_state = state AND is_settlement IS NULL
        AND (CAST(details AS text) <> '{}' OR terms IS NOT NULL AND is_capture IS NULL), false
))
