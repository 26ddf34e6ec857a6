"""Applies decisions to PostgreSQL and publishes their outcomes."""
