"""Provides the process-wide services: logging, metrics, signals and timeouts."""
