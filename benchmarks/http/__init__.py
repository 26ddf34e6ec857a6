"""Benchmarks of the HTTP API, its event streams and the sinks."""
