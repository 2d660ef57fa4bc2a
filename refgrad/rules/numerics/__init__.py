"""Numerical pieces that the rules of several families share."""
