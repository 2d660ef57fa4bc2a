"""No missed fault and no false alarm, under many seeds."""

import jax
import pytest

from refgrad import Certifier
from tests.corpus import allowances, cases, further, recipes, sceptical, slack

CASES = (
    cases.CASES + further.CASES + sceptical.CASES + slack.CASES + allowances.CASES + recipes.CASES
)
UNDECIDABLE = {  # the evidence is lost to rounding, so these may be inconclusive, but never wrong
    "distances_by_expansion_wrong",
    "foreign_forward_rounded_phase_wrong",
    "small_argument_loses_its_digits_wrong",
    "opaque_backward_in_bfloat16_wrong",
    "opaque_bfloat16",
    "opaque_float16",
    "opaque_forward_last_element",
    "opaque_forward_last_element_wrong",
    "opaque_penalty_forgotten",
}


@pytest.mark.parametrize("case", CASES, ids=[case.name for case in CASES])
def test_verdict(case, request):
    with jax.enable_x64(case.x64):
        fn, args, *options = case.build()
        certifier = Certifier(fn, args, **dict(*options))
        for seed in range(request.config.getoption("seeds")):
            certificate = certifier(args, seed)
            if case.name in UNDECIDABLE and certificate.verdict == "inconclusive":
                continue
            assert certificate.verdict == ("certified" if case.sound else "refuted"), certificate
            if case.culprit is not None:
                assert {finding.argnum for finding in certificate.findings} == {case.culprit}
