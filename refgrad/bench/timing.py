"""Times several calls side by side."""

import time
from collections.abc import Callable, Mapping
from typing import Any

import jax

ROUNDS = 5
BURST = 0.02  # seconds; long enough for another library's idle threads to stop spinning


def interleaved(calls: Mapping[str, Callable[[], Any]], rounds: int = ROUNDS) -> dict[str, float]:
    """Each call's least time in seconds. They take turns, to meet the same disturbances."""
    for call in calls.values():
        _seconds(call)
    least = dict.fromkeys(calls, float("inf"))
    for _ in range(rounds):
        for name, call in calls.items():
            times: list[float] = []
            while sum(times) < BURST or (len(times) < 2 and times[0] < 10 * BURST):
                times.append(_seconds(call))
            least[name] = min(least[name], *times)
    return least


def _seconds(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    jax.block_until_ready(call())
    return time.perf_counter() - start
