"""The CLI commands, grouped by purpose. Each command function has its command's name."""
