import contextlib
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import distributed
import psutil
import pytest

from refgrad.sweeps.config.files import read_config
from refgrad.sweeps.expansion import expand
from refgrad.sweeps.jobs import Task
from refgrad.sweeps.mistakes import UsageError
from refgrad.sweeps.runner import Shard
from refgrad.sweeps.store.merging import merge
from refgrad.sweeps.workers.cluster import ClusterPool
from tests.sweeps.scripted import Scripted, arrivals, eventually

KERNELS = """
import jax

@jax.custom_vjp
def square(x):
    if len(x) == 3:
        raise ValueError("three")
    return x * x

square.defvjp(lambda x: (square(x), x), lambda x, g: ((2 * g * x).at[4:].set(0),))
"""
CONFIG = """
dtypes = "f32"
shrink = false
[[sweep]]
target = "kernels.py:square"
args = ["n"]
dims = { n = [2, 3, 5] }
[[sweep]]
target = "exp"
cases = 0
"""


STUCK = """
import ctypes, os, pathlib

def stuck(x):
    pathlib.Path(__file__).with_name("gate.arrived").write_text(str(os.getpid()))
    ctypes.PyDLL(None).sleep(600)  # in C, and holding the interpreter's lock
"""


def local_cluster(n_workers):
    return distributed.LocalCluster(
        n_workers=n_workers,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        worker_dashboard_address="127.0.0.1:0",
    )


def dask_worker_of(pid, cluster):
    ancestors = {process.pid for process in psutil.Process(pid).parents()}
    (found,) = ancestors & {nanny.pid for nanny in cluster.workers.values()}
    return found


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("REFGRAD_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "cache"))
        with local_cluster(n_workers=2) as cluster:
            yield cluster


def test_every_way_to_run_gives_the_same_results(sweep, tmp_path, cluster):
    (tmp_path / "kernels.py").write_text(KERNELS)
    (tmp_path / "sweep.toml").write_text(CONFIG)
    jobs = expand(read_config(tmp_path / "sweep.toml"))

    def results(records):
        return {r.case: (r.verdict, r.reason, r.findings, r.resolution) for r in records}

    alone = results(sweep(jobs, "one").records)
    assert [r[0] for r in alone.values()] == ["certified", "error", "refuted", "certified"]
    raised = sweep(jobs[1:2], "raised").records[0]
    assert 'kernels.py", line 7, in square' in raised.report
    assert results(sweep(jobs[::-1], "two", workers=2).records) == alone
    for index in range(3):
        sweep(jobs, f"shard{index}", shard=Shard(index, 3))
    merged, gaps = merge(tmp_path / f"shard{index}" for index in range(3))
    assert (results(merged), gaps) == (alone, [])
    assert (
        results(sweep(jobs, "dask", pool=ClusterPool(cluster.scheduler_address)).records) == alone
    )
    assert sweep(jobs, "dask", pool=ClusterPool(cluster.scheduler_address)).reused == 2


def test_a_cluster_outlives_crashes_hangs_and_a_killed_worker(sweep, tmp_path, cluster):
    gate = tmp_path / "gate"
    jobs = [
        Scripted(name="held", action=("wait", str(gate))),
        Scripted(name="crash", action=("segfault",)),
        Scripted(name="hang", action=("hang",), timeout=1),
        *(Scripted(name=str(i)) for i in range(6)),
    ]
    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(sweep, jobs, pool=ClusterPool(cluster.scheduler_address))
        try:
            (first,) = eventually(lambda: arrivals(gate))
            os.kill(dask_worker_of(first, cluster), signal.SIGKILL)
            eventually(lambda: len(arrivals(gate)) == 2)
        finally:
            gate.touch()
        held, crash, hang, *rest = running.result().records
    assert (held.verdict, crash.error, hang.error) == ("certified", "crashed", "timeout")
    assert {record.verdict for record in rest} == {"certified"}
    eventually(lambda: not any(map(psutil.pid_exists, arrivals(gate))))


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a thread watches the parent")
@pytest.mark.parametrize("killed", ["local sweep", "sweep on Dask", "Dask worker"])
def test_a_worker_stuck_in_native_code_does_not_outlive_its_parent(tmp_path, cluster, killed):
    (tmp_path / "stuck.py").write_text(STUCK)
    command = [sys.executable, "-m", "refgrad", "certify", "stuck.py:stuck", "--arg=2"]
    command += ["--dtype=float32", "--timeout=600"]
    command += ["--scheduler", cluster.scheduler_address] * ("Dask" in killed)
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[3])}
    with subprocess.Popen(command, cwd=tmp_path, env=environment) as parent:
        try:
            worker = psutil.Process(eventually(lambda: arrivals(tmp_path / "gate"))[0])
            if killed == "Dask worker":
                os.kill(dask_worker_of(worker.pid, cluster), signal.SIGKILL)
        finally:
            parent.kill()
    try:
        assert eventually(lambda: not worker.is_running(), seconds=60)
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            worker.kill()


def test_losing_the_scheduler_is_a_message():
    with local_cluster(n_workers=0) as empty:
        notes = []
        pool = ClusterPool(empty.scheduler_address, notes.append)
        with ThreadPoolExecutor(1) as thread, contextlib.closing(pool):
            running = thread.submit(list, pool.run([Task(Scripted(name="a"), "")]))
            eventually(lambda: empty.scheduler.tasks)
            empty.close()
            with pytest.raises(UsageError, match="lost the cluster"):
                running.result()
    assert "no worker yet" in notes[0]
