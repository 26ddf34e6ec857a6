"""The `orderlane` command."""
