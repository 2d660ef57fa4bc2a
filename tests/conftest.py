import jax
import pytest

jax.config.update("jax_num_cpu_devices", 4)  # for the sharding check


@pytest.fixture(autouse=True, scope="module")
def forget_compilations():
    """JAX keeps every executable, and thousands of them exhaust a process's memory maps."""
    yield
    jax.clear_caches()


@pytest.fixture(autouse=True)
def private_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("REFGRAD_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "cache"))


def pytest_addoption(parser):
    parser.addoption("--seeds", type=int, default=2, help="how many seeds the corpus is run under")
