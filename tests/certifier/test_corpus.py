"""No missed fault and no false alarm, under many seeds."""

import jax
import pytest

from refgrad import Certifier
from tests.corpus import cases, further, sceptical, slack

CASES = cases.CASES + further.CASES + sceptical.CASES + slack.CASES


@pytest.mark.parametrize("case", CASES, ids=[case.name for case in CASES])
def test_verdict(case, request):
    with jax.enable_x64(case.x64):
        fn, args, *options = case.build()
        certifier = Certifier(fn, args, **dict(*options))
        for seed in range(request.config.getoption("seeds")):
            certificate = certifier(args, seed)
            if case.name in sceptical.UNDECIDABLE and certificate.verdict == "inconclusive":
                continue
            assert certificate.verdict == ("certified" if case.sound else "refuted"), certificate
            if case.culprit is not None:
                assert {finding.argnum for finding in certificate.findings} == {case.culprit}
