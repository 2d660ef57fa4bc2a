"""Where a rule is wrong, why, and how that reads."""
