"""No missed fault and no false alarm, under many seeds."""

import jax
import pytest

from refgrad import Certifier
from tests.corpus import allowances, cases, further, paths, programs, recipes, sceptical, slack

FILES = cases, further, sceptical, slack, allowances, recipes, programs, paths
CASES = [case for file in FILES for case in file.CASES]
# The evidence is hidden or lost to rounding, so these may be inconclusive, but never wrong.
UNDECIDABLE = {
    "distances_by_expansion_wrong",
    "foreign_faint_second_result_doubled",
    "foreign_faint_second_result_doubled_wrong",
    "foreign_float16_lane_is_one_percent_off_wrong",
    "foreign_forward_one_slope_of_many",
    "foreign_outliers_beside_float8_wrong",
    "foreign_forward_one_slope_of_many_wrong",
    "foreign_forward_rounded_phase_wrong",
    "foreign_tie_shares_fall_short_wrong",
    "heating_in_kelvin_wrong",
    "opaque_backward_in_bfloat16_wrong",
    "opaque_bfloat16",
    "opaque_float16",
    "opaque_forward_last_element",
    "opaque_forward_last_element_wrong",
    "opaque_penalty_forgotten",
    "primitive_computes_in_bfloat16",
    "primitive_computes_in_bfloat16_wrong",
    "primitive_series_branch",
    "primitive_series_branch_wrong",
    "ray_stops_early_going_forward_only_wrong",
    "second_result_has_a_rounded_phase_wrong",
    "small_argument_loses_its_digits_wrong",
    "transient_taken_for_the_steady_state_wrong",
}
# False certificates, by the limit that lets each through. docs/method.md states these limits.
MISSED = {
    "discounted_sum_cut_going_back_wrong": "a loop may stop 1% short",
    "foreign_corner_tile_is_off_wrong": "a hidden rule's tile is in no group",
    "loud_row_loses_its_projection_wrong": "the error is lost beside the largest gradient",
    "loud_row_overflows_before_a_float8_store_wrong": "the same",
    "rounding_trick_beside_a_wrong_element_wrong": "a hidden rule's short line is in no group",
    "skip_connection_goes_through_float8_wrong": "autodiff underflows nearly as much",
    "small_product_stored_before_the_gain_wrong": "a long sum could underflow as much",
}


def marked(case):
    missed = pytest.mark.xfail(reason=MISSED.get(case.name), raises=AssertionError, strict=True)
    return pytest.param(case, id=case.name, marks=[missed] if case.name in MISSED else [])


@pytest.mark.parametrize("case", list(map(marked, CASES)))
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
