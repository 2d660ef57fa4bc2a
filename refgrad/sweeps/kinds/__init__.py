"""The kinds of job: certifying a rule, checking another framework, and exporting vectors."""
