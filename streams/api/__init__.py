"""The HTTP API: decisions, reads and server-sent events, for callers that have a token."""
