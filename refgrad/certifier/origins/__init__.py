"""From a verdict to the line: which rule, op or guard inside a function is to blame."""
