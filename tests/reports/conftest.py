import pytest

from refgrad.sweeps.records import Finding, Record

HOSTILE = (
    "<img src=x onerror=\"document.title='run'\"></script>[bold]:smile: {{7*7}} \x1b[2J\0\udc80"
)


@pytest.fixture(scope="session")
def records():
    """One of each verdict, with a refuted form of three shapes."""

    def record(target, verdict, dtype="float32", t=8, **fields):
        case, form = (f"{target}(real[{size}]) {dtype}" for size in (t, "t"))
        labels = {"case": case, "form": form, "target": target, "family": "unary", "dtype": dtype}
        return Record(**labels, verdict=verdict, sizes={"t": t}, device="cpu", **fields)

    finding = Finding(argnum=0, name="x", where="the last row", picture=[[0, 0], [0.001, 1]])
    return [
        record("exp", "certified"),
        record("exp", "certified", "bfloat16"),
        record("tanh", "certified"),
        record("tanh", "refuted", t=9, report="x is wrong", command="again 9", findings=[finding]),
        record("tanh", "refuted", t=12, report="x is wrong", command="again 12"),
        record("sin", "error", reason="timed out", report="timed out", error="timeout"),
        record("cos", "inconclusive", reason="no oracle", report="no oracle"),
        record("cos", "unsupported", "float64", reason="tpu has no float64"),
    ]


@pytest.fixture(scope="session")
def hostile():
    """A record with markup and control characters in all its text."""
    names = "case form target family dtype reason report command device".split()  # noqa: SIM905
    finding = Finding(name=HOSTILE, where=HOSTILE, picture=[[1]])
    return Record(
        **dict.fromkeys(names, HOSTILE),
        verdict="refuted",
        findings=[finding],
        versions={HOSTILE: HOSTILE},
    )
