import contextlib

import pytest

from refgrad.sweeps.runner import run_sweep
from refgrad.sweeps.store.results import locked
from refgrad.sweeps.workers.pools import LocalPool


@pytest.fixture
def sweep(tmp_path):
    def run(jobs, out="out", workers=1, pool=None, **options):
        pool = pool or LocalPool(workers)
        with locked(tmp_path / out) as store, contextlib.closing(pool):
            return run_sweep(jobs, store, pool, **options)

    return run
