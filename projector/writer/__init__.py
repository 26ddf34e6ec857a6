"""The transaction that loads the state, decides and writes the results for every batch."""
