"""Each op's first case passes every check, and a sample of the others passes the usual ones.

`make certify` runs every case in float32 and bfloat16, and `configs/full.toml` in every dtype.
"""

import zlib

import numpy as np

from refgrad.certifier import certify_case
from tests.catalogue import every_rule, typical


@every_rule
def test_a_case_of_each_kind_of_dtype(rule):
    op, rng = rule.op, np.random.default_rng(zlib.crc32(rule.op.name.encode()))
    for kind in (["float16", "bfloat16"], ["float64"], ["complex64", "complex128"]):
        dtypes = [dtype for dtype in kind if not op.limitation("cpu", dtype)]
        if choices := [(case, dtype) for dtype in dtypes for case in op.cases_for(dtype)]:
            certificate = certify_case(rule, *choices[rng.integers(len(choices))])
            assert certificate, str(certificate)


@every_rule
def test_optional_checks(rule):
    case, dtype = typical(rule)
    assert case.smooth
    checks = ["vmap", "eager", "cost", "sharding"]
    if not any(rule.op.limitation(backend, dtype) for backend in ("gpu", "tpu")):
        checks.append("lowering")
    certificate = certify_case(rule, case, dtype, order=2, checks=checks)
    assert certificate, str(certificate)
