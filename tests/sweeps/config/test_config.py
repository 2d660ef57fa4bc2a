import contextlib
import itertools
import pickle
import shlex

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from refgrad import cli
from refgrad.core import REALS, case, op, rule
from refgrad.core.cases import size_of
from refgrad.sweeps.config import sizes
from refgrad.sweeps.config.arguments import _substituted
from refgrad.sweeps.config.files import Sweep, read_config, shipped_configs
from refgrad.sweeps.config.settings import Settings
from refgrad.sweeps.expansion import expand
from refgrad.sweeps.mistakes import UsageError
from refgrad.sweeps.targets import Target

quick = settings(max_examples=150, deadline=None, derandomize=True, database=None)

KERNELS = """
def attention(q, k, v, causal=False):
    return q

def plain(*args, **kwargs):
    return args[0]

SIZE = 8
"""
CONFIG = """\
dtypes = ["float32", "bfloat16"]  # naïve defaults

[[sweep]]
target = "lib/kernels.py:attention"
reference = "lib/kernels.py:plain"
args = ["b t h d", "b t h d", "b t h d"]
dims = { b = [1, 2], t = [1, 127, 128], h = 2, d = [16, 64] }
kwargs = { causal = [true, false] }
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("configs")
    (folder / "lib").mkdir()
    (folder / "lib" / "kernels.py").write_text(KERNELS)
    (folder / "broken.py").write_text("raise SystemExit('needs a GPU')")
    return folder


def jobs_of(folder, content):
    path = folder / "my.toml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return expand(read_config(path))


def ids(jobs):
    return [job.id for job in jobs]


def swept(**table):
    return expand([Sweep(Settings.read({"dtypes": "float32"} | table))])


def test_a_config_gives_the_whole_grid(folder):
    jobs = jobs_of(folder, CONFIG)
    assert len(set(ids(jobs))) == 2 * (2 * 3 * 2) * 2
    assert jobs[0].id == (
        "lib/kernels.py:attention(real[1,1,2,16], real[1,1,2,16], real[1,1,2,16], causal=True)"
        " float32 reference=lib/kernels.py:plain"
    )


@pytest.mark.parametrize(
    "variant",
    [
        CONFIG.replace("\n", "\r\n").encode("utf-8-sig"),
        CONFIG.encode("utf-16"),
        CONFIG.encode("cp1252"),
        CONFIG.replace("lib/", "lib\\\\"),
        CONFIG.replace('"float32", "bfloat16"', '"Float32", "bf16", "fp32"'),
        CONFIG.replace("[[sweep]]", "[sweep]"),
        CONFIG.replace("[[sweep]]", ""),
        CONFIG.replace("b t h d", "b, t,h  d"),
        CONFIG.replace("b = [1, 2]", 'b = "1..2"'),
        CONFIG.replace("[16, 64]", "{ min = 16, max = 64, step = 48 }"),
        CONFIG + CONFIG[CONFIG.index("[[sweep]]") :],
    ],
    ids=itertools.count(),
)
def test_other_spellings_give_the_same_cases(folder, variant):
    assert ids(jobs_of(folder, variant)) == ids(jobs_of(folder, CONFIG))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("dtypes", "dtype", "unknown key 'dtype'. Did you mean 'dtypes'?"),
        (
            '"bfloat16"',
            '"bflaot16"',
            "dtypes[1]: 'bflaot16' is not a dtype. Did you mean 'bfloat16'?",
        ),
        ("[[sweep]]", "[[sweeps]]", "Did you mean 'sweep'?"),
        ("kwargs =", "kwarg =", "sweep 1: unknown key 'kwarg'. Did you mean 'kwargs'?"),
        ("lib/kernels.py:attention", "sofmax", "target: no op or family matches 'sofmax'. Did you"),
        (":attention", ":atention", "Did you mean 'attention'?"),
        (":attention", ":SIZE", "is not a function"),
        (":attention", "", "name the function too"),
        ("kernels.py:plain", "kernel.py:plain", "Did you mean 'kernels.py'?"),
        ("lib/kernels.py:plain", "broken.py:f", "reference: importing broken.py raised SystemExit"),
        ("lib/kernels.py:plain", "lib\\kernels.py:f", "Write paths with /"),
        ("h = 2, ", "", "dims: 'h' has no size"),
        ("h = 2", "h = 2, tt = 1", "dims: no shape uses 'tt'. Did you mean 't'?"),
        ("h = 2", "h = -2", "dims.h: -2 is not a size"),
        ("h = 2", "h = true", "dims.h: True is not a size"),
        ("h = 2", 'h = "9..1"', "holds no size"),
        ("h = 2", 'h = "1..1000000000"', "48,000,000,000 cases, and the limit is 200,000"),
        ('["b t h d", ', "[", "missing a required argument: 'v'"),
        ('["b t h d"', '["b t/2"', "args[0]: shape: 't/2' is not a dimension"),
        ('["b t h d"', '["t-2"', "the shape 't-2' is negative"),
        ('["b t h d"', '[{shape = "t", dtype = "int32"}', "need a range"),
        ('["b t h d"', '[{shape = "t", range = [2, 1]}', "the range [2, 1] is empty"),
        ('["b t h d"', '[{shap = "t"}', "Did you mean 'shape'?"),
        ("causal =", "casual =", "its parameters (q, k, v, causal)"),
        ("[true, false]", "[]", "kwargs.causal: a list gives the values to try"),
        ("args = [", "# [", "it has no cases of its own"),
        ("target =", "# ", "it has no target"),
        ("kwargs =", 'checks = ["vmpa"] #', "Did you mean 'vmap'?"),
        ("kwargs =", 'backend = "npu" #', "'npu' is not a backend"),
        ("kwargs =", "timeout = 0 #", "timeout: should be greater than 0"),
        ("kwargs =", "argnums = 3 #", "there is no argument 3"),
        ("kwargs =", "dtypes = [] #", "no case is selected"),
        ("kwargs =", "kwargs", "not valid TOML"),
    ],
)
def test_a_mistake_names_its_file_its_key_and_a_remedy(folder, old, new, message):
    with pytest.raises(UsageError) as caught:
        jobs_of(folder, CONFIG.replace(old, new, 1))
    assert str(caught.value).startswith(f"{folder / 'my.toml'}: ")
    assert message in str(caught.value)


def test_a_sweep_overrides_the_defaults_and_adds_to_their_dimensions(folder):
    text = """
        target = "exp"
        dims = { m = 7, n = 8, unused = 1 }
        dtypes = "f16"
        [[sweep]]
        cases = 0
        [[sweep]]
        args = ["m n"]
        dims = { n = 0 }
        dtypes = "f64"
        seed = 3
    """
    assert ids(jobs_of(folder, text)) == ["exp(real[7,8]) float16", "exp(real[7,0]) float64 seed=3"]


def test_an_ops_own_cases_take_sizes_and_options():
    jobs = swept(target="softmax", cases=0, dims={"*": [2, 9]}, kwargs={"axis": [0, "None"]})
    shapes = {job.case().draw()[0][0].shape for job in jobs}
    assert {size for shape in shapes for size in shape} == {2, 9}
    assert {job.case().kwargs["axis"] for job in jobs} == {0, None}
    with pytest.raises(UsageError, match="Give args to try size 0"):
        swept(target="softmax", dims={"*": "0..2"})


def test_two_cases_that_read_alike_are_both_run():
    twice = op(cases=[case(REALS("n"), f=lambda x: x), case(REALS("n"), f=lambda x: -x)])
    function = rule(twice(lambda x, *, f: f(x)))(lambda g, f: f(g))
    jobs = expand([Sweep(Settings(dtypes=["float32"]))], Target("twice", "", given=function))
    assert [job.number for job in jobs] == [0, 1]


def test_args_take_their_domains_from_the_ops_first_case():
    (log,) = swept(target="log", args=["500"])
    assert log.case().draw()[0][0].min() > 0
    loss = "softmax_cross_entropy_with_integer_labels"
    (job,) = swept(target=loss, args=["2 t v+1", "2 t"], dims={"t": 200, "v": 10})
    assert set(job.case().draw()[0][1].flat) == set(range(11))


def test_tables_give_ranges_integers_lists_and_static_values(folder):
    args = [
        {"shape": "99", "dtype": "int8", "range": ["-v", "v"]},
        {"shape": "99", "range": [2, 3]},
        ["1", {"shape": "2", "dtype": "bool"}],
        {"value": "ij"},
    ]
    (job,) = swept(target=f"{folder}/lib/kernels.py:plain", args=args, dims={"v": 2})
    (labels, x, (first, mask), text), _ = job.case().draw("float16")
    assert (labels.dtype, set(labels)) == (np.int8, {-2, -1, 0, 1})
    assert x.dtype == np.float16 and 2 <= x.min() < x.max() <= 3
    assert (first.shape, mask.dtype, text) == ((1,), bool, "ij")


def test_a_case_does_not_depend_on_its_neighbours_or_its_process():
    table = {"dims": {"*": "1..99"}, "samples": 3, "cases": 0}
    alone, among = swept(target="exp", **table), swept(target=["sin", "exp"], **table)[3:]
    assert ids(alone) == ids(among) != ids(swept(target="exp", seed=1, **table))
    sent = pickle.loads(pickle.dumps(among[0]))
    np.testing.assert_array_equal(sent.case().draw()[0], alone[0].case().draw()[0])


def test_a_sample_favours_edges():
    drawn = [p["t"] for s in range(40) for p in sizes.points({"t": range(1001)}, 10, str(s))]
    assert {0, 1, 2, 7, 127, 128, 129, 1000} <= set(drawn)
    assert 0.6 < np.isin(drawn, [*sizes.EDGES, 1000]).mean() < 0.9


@quick
@given(st.lists(st.integers(1, 12), max_size=3), st.integers(1, 40), st.text(max_size=3))
def test_a_sample_is_as_many_different_points_of_the_grid_as_asked(lengths, samples, seed):
    choices = {str(i): range(5, 5 + 3 * length, 3) for i, length in enumerate(lengths)}
    points = sizes.points(choices, samples, seed)
    assert len({str(point) for point in points}) == min(samples, np.prod(lengths))
    assert all(size in choices[name] for point in points for name, size in point.items())


@pytest.mark.parametrize("dimension", ["n", "-n", "2*n+1", "m*n-n"])
def test_substituting_dimensions_keeps_their_value(dimension):
    substituted = _substituted(dimension, {"n": "t-2", "m": "2*t+v"})
    assert size_of(substituted, {"t": 7, "v": 3}) == size_of(dimension, {"n": 5, "m": 17})


words = st.sampled_from(["exp", "m n", "m", "n", "*", "1..3", "f32", "int32", "ties", "", "a:b"])
keys = st.sampled_from(["m", "n", "*", "shape", "dtype", "range", "domain", "value", "min", "max"])
values = st.recursive(
    words | st.integers(-1, 4) | st.floats() | st.booleans() | st.dates() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(keys, inner, max_size=3),
    max_leaves=6,
)


@settings(quick, max_examples=400)
@given(st.dictionaries(st.sampled_from([*Settings.model_fields]), values, min_size=1, max_size=2))
def test_any_table_gives_cases_that_can_be_drawn_or_a_message(table):
    with contextlib.suppress(UsageError):
        job = swept(**{"target": "exp", "args": ["m"], "dims": {"m": 2}} | table)[0]
        assert job.case().draw(job.dtype, job.seed)


@quick
@given(st.integers(0, len(CONFIG)), st.integers(0, 5), st.binary(max_size=3))
def test_any_damage_to_a_file_gives_cases_or_a_message(folder, start, length, junk):
    data = CONFIG.encode()
    with contextlib.suppress(UsageError):
        assert jobs_of(folder, data[:start] + junk + data[start + length :])


options = st.recursive(
    st.booleans() | st.integers(-9, 9) | st.floats() | st.text(st.characters(codec="utf-8")),
    lambda inner: st.lists(inner, max_size=2),
    max_leaves=3,
)


@settings(quick, max_examples=50)
@given(options)
def test_a_cases_command_selects_just_that_case(folder, option):
    plain = f"{folder}/lib/kernels.py:plain"
    (job,) = swept(
        target=plain,
        reference=plain,
        args=["t 2", "", [{"shape": "t", "dtype": "int32", "range": ["-t", 9]}], {"value": option}],
        kwargs={"option": [option], "mask": {"shape": "t", "domain": "mask"}},
        dims={"t": 5},
        argnums=[0, 1],
        checks="vmap",
        order=2,
        seed=4,
    )
    selected = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("refgrad.cli.certify.run_jobs", lambda jobs, _: selected.extend(jobs))
        cli.main(shlex.split(job.command)[1:])
    assert ids(selected) == [job.id]


@pytest.mark.parametrize(
    "name", ["smoke", "full", "broadcasting", "transformer", "convnet", "gpu", "tpu"]
)
def test_a_shipped_config_is_found_by_name_from_any_folder(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert name in shipped_configs()
    jobs = expand(read_config(name))
    assert len(jobs) >= (10_000 if name == "full" else 20)
    assert {job.backend for job in jobs} == {name if name in ("gpu", "tpu") else "cpu"}
