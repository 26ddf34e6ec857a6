"""The lifecycle model, its TOML parser, and the catalog of actions."""
