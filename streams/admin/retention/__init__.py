"""The commands that bound storage: `checkpoint`, `trim`, `archive` and `erase`."""
