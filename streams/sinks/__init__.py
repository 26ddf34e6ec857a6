"""Delivers applied outcomes, as CloudEvents, to webhooks and to JSON topics."""
