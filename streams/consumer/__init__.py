"""Provides `subscribe` and `tail`, which read outcomes from Kafka without using the projection."""
