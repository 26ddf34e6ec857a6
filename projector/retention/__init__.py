"""The Parquet files of checkpoints and archives, and the queries that select rows to remove."""
