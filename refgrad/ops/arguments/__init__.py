"""How the ops read their options: axes, windows, padding."""
