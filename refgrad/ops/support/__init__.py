"""Helpers that the plain forwards share."""
