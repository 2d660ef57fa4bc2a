"""Where the values of cases come from."""
