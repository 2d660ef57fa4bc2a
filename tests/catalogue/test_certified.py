"""Every case is certified in float32, and one in each other dtype.

`configs/full.toml` has every case in every dtype; so has this test with REFGRAD_ALL_DTYPES=1.
"""

import os
import zlib

from refgrad.certifier import certify_case
from tests.catalogue import every_rule, typical


def assert_certified(certificates):
    failures = [str(certificate) for certificate in certificates if not certificate]
    assert not failures, "\n".join(failures)


@every_rule
def test_every_case(rule):
    dtype = typical(rule)[1]
    assert_certified(certify_case(rule, case, dtype) for case in rule.op.cases_for(dtype))


@every_rule
def test_other_dtypes(rule):
    def chosen(dtype):
        cases = rule.op.cases_for(dtype)
        if os.environ.get("REFGRAD_ALL_DTYPES") or not cases:
            return cases
        return [cases[zlib.crc32(dtype.encode()) % len(cases)]]

    dtypes = [
        d for d in rule.op.dtypes if d != typical(rule)[1] and not rule.op.limitation("cpu", d)
    ]
    assert_certified(certify_case(rule, case, dtype) for dtype in dtypes for case in chosen(dtype))


@every_rule
def test_optional_checks(rule):
    case, dtype = typical(rule)
    assert case.smooth
    checks = ["vmap", "eager", "cost", "sharding"]
    if not any(rule.op.limitation(backend, dtype) for backend in ("gpu", "tpu")):
        checks.append("lowering")
    assert_certified([certify_case(rule, case, dtype, order=2, checks=checks)])
