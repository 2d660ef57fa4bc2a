"""Times several calls side by side."""

import time
from collections.abc import Callable, Mapping
from typing import Any

import jax

from refgrad.certifier import device_for

ROUNDS = 5
BURST = 0.02  # seconds; long enough for another library's idle threads to stop spinning
QUEUED = 16  # calls in flight on an accelerator, where one wait takes longer than most kernels


def interleaved(calls: Mapping[str, Callable[[], Any]], rounds: int = ROUNDS) -> dict[str, float]:
    """Each call's least time in seconds. They take turns, to meet the same disturbances."""
    count = 1 if device_for(None).platform == "cpu" else QUEUED
    for call in calls.values():
        _seconds(call, 1)
    least = dict.fromkeys(calls, float("inf"))
    for _ in range(rounds):
        for name, call in calls.items():
            times: list[float] = []
            while sum(times) < BURST or (len(times) < 2 and times[0] < 10 * BURST):
                times.append(_seconds(call, count))
            least[name] = min(least[name], min(times) / count)
    return least


def _seconds(call: Callable[[], Any], count: int) -> float:
    start = time.perf_counter()
    for _ in range(count - 1):
        call()
    jax.block_until_ready(call())
    return time.perf_counter() - start
