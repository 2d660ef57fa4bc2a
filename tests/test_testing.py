import os
import subprocess
import sys
import unittest
from pathlib import Path
from xml.etree import ElementTree

import jax
import pytest

from refgrad import testing

ROOT = Path(__file__).parents[1]

test_a_target_becomes_pytest_parameters = testing.pytest_cases(
    "exp", dtypes="float32", cases=[0, 1]
)


@jax.custom_vjp
def square(x):
    return x * x


square.defvjp(lambda x: (x * x, x), lambda x, g: ((2 * g * x).at[2:].set(0),))


@pytest.fixture
def config(tmp_path):
    path = tmp_path / "sweep.toml"
    path.write_text('target = "exp"\nargs = ["n"]\ndims = { n = "1..3" }\ndtypes = "f32"')
    return path


def test_a_function_becomes_absltest_cases_that_fail_with_the_report():
    tests = testing.absltest_cases(square, args=["n"], dims={"n": [2, 3]}, dtypes="float32")
    result = unittest.TestResult()
    unittest.defaultTestLoader.loadTestsFromTestCase(tests).run(result)
    ((test, message),) = result.failures
    assert (result.testsRun, result.errors) == (2, [])
    assert "square_real_3_float32" in test.id()
    assert "refuted" in message.lower()


def test_static_arguments_stay_static_and_keyword_arrays_are_differentiated():
    def shifted(x, mode, *, shift):
        return x + square(shift) if mode == 0.5 else x

    kwargs = {"shift": {"shape": "3"}}
    (case,) = testing.cases(shifted, args=["3", {"value": 0.5}], kwargs=kwargs, dtypes="f64")
    with pytest.raises(AssertionError, match=r"(?s)float64.*gradient of shift \(argument 2\)"):
        case.check()


def test_settings_replace_those_of_a_config(config):
    cases = testing.cases(config, dtypes="bf16")
    assert [str(case) for case in cases] == [f"exp(real[{n}]) bfloat16" for n in (1, 2, 3)]


def test_a_dtype_that_the_backend_lacks_is_skipped():
    (case,) = testing.cases("exp", cases=0, dtypes="float64", backend="tpu")
    with pytest.raises(unittest.SkipTest, match="tpu has no float64"):
        case.check()


def entry_point(config, *options, **variables):
    variables |= {"PYTHONPATH": ROOT, "REFGRAD_CACHE_DIR": config.parent / "cache"}
    return subprocess.run(
        [sys.executable, "-m", "refgrad.testing", config, *options],
        env=os.environ | {name: str(value) for name, value in variables.items()},
        capture_output=True,
        text=True,
    )


def test_the_entry_point_honours_bazels_variables(config, tmp_path):
    shards = []
    for index in range(2):
        status, xml = tmp_path / f"status{index}", tmp_path / f"{index}.xml"
        result = entry_point(
            config,
            TEST_TOTAL_SHARDS=2,
            TEST_SHARD_INDEX=index,
            TEST_SHARD_STATUS_FILE=status,
            XML_OUTPUT_FILE=xml,
        )
        assert result.returncode == 0, result.stderr
        assert status.exists()
        shards.append({case.get("name") for case in ElementTree.parse(xml).iter("testcase")})
    assert [len(shards[0]), len(shards[1]), len(shards[0] | shards[1])] == [2, 1, 3]


def test_the_entry_point_gives_status_2_for_a_config_that_breaks_the_reader(config):
    huge = config.with_name("huge.toml")
    huge.write_text(f'target = "exp"\nseed = 0x{"f" * 5000}')
    assert entry_point(huge).returncode == 2


def test_the_entry_point_gives_status_2_for_a_wrong_option(config):
    result = entry_point(config, "--bogus")
    assert result.returncode == 2 and "bogus" in result.stderr


def test_the_entry_point_refuses_a_missing_backend(config):
    result = entry_point(config, "--backend", "tpu", JAX_PLATFORMS="cpu")
    assert result.returncode == 2
    assert "tpu" in result.stderr and "Traceback" not in result.stderr


@pytest.mark.parametrize(("body", "status"), [("square(x)", 1), ("1 / 0", 3)])
def test_the_entry_point_tells_a_refutation_from_an_error(config, body, status):
    config.with_name("mine.py").write_text(f"from {__name__} import square\nf = lambda x: {body}")
    config.write_text('target = "mine.py:f"\nargs = ["3"]\ndtypes = "f32"')
    assert entry_point(config).returncode == status


def test_the_entry_point_gives_status_2_if_it_cannot_write_its_xml(config):
    assert entry_point(config, XML_OUTPUT_FILE=config / "out.xml").returncode == 2
