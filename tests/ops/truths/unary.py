"""Exact values and slopes of the unary ops."""

import mpmath as mp

from tests.ops.accuracy import Truth

TRUTHS = [
    Truth("exp", mp.exp, [mp.exp]),
]
