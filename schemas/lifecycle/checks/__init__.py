"""The checks that `check_lifecycle` runs. Each yields problems that say what to change."""
