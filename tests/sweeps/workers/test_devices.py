import pytest

from refgrad.sweeps.workers.devices import Environment, pinning
from refgrad.sweeps.workers.pools import LocalPool, cores


def test_a_gpu_worker_sees_one_of_the_visible_cards_and_does_not_preallocate():
    assert pinning("gpu", 1, {})["CUDA_VISIBLE_DEVICES"] == "1"
    pinned = pinning("gpu", 1, {"CUDA_VISIBLE_DEVICES": "4, 6"})
    assert pinned["CUDA_VISIBLE_DEVICES"] == "6"
    assert pinned["XLA_PYTHON_CLIENT_PREALLOCATE"] == "false"
    assert pinning("gpu", None, {}) == {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}


def test_a_tpu_worker_has_one_chip():
    pinned = pinning("tpu", 2, {})
    assert (pinned["TPU_VISIBLE_CHIPS"], pinned["TPU_PROCESS_BOUNDS"]) == ("2", "1,1,1")
    assert pinning("tpu", None, {}) == pinning("cpu", 2, {}) == {}


@pytest.mark.parametrize(
    ("backend", "options", "several", "devices"),
    [
        ("cpu", {}, False, [None] * cores()),
        ("gpu", {}, False, [0, 1, 2]),
        ("gpu", {"size": 5}, False, [0, 1, 2, 0, 1]),
        ("tpu", {"size": 5}, False, [0, 1, 2]),
        ("gpu", {"size": 1, "first_device": 4}, False, [1]),
        ("gpu", {}, True, [None]),
    ],
)
def test_workers_are_dealt_to_three_accelerators(monkeypatch, backend, options, several, devices):
    monkeypatch.setattr(LocalPool, "survey", lambda *_: Environment("card", 3, {}, ""))
    assert LocalPool(**options).devices(backend, several) == devices
