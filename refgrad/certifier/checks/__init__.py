"""The properties of a rule, one module each. A check takes a `Trial` and gives a `Certificate`."""
