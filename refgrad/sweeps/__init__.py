"""Runs many cases in worker processes, and keeps their results."""
