import inspect

import numpy as np
import pytest

from refgrad.core import IntArray, op
from refgrad.core.calls import OnArrays

X, Y, IDS = np.float32([1, 2]), np.float32([10, 20]), np.int32([1, 0])


def names(call):
    return list(inspect.signature(call).parameters)


def picked(x, times=1, ids: IntArray = None, *, shift: float = 0):
    return times * x[ids] + shift, ids


def test_an_ops_options_are_bound_and_its_arrays_come_in_its_order():
    call = OnArrays(picked, (), {"shift": 5, "ids": IDS, "x": X, "times": 2}, op([])(picked))
    assert (call.__name__, names(call)) == ("picked", ["x", "ids"])
    assert call(*call.args)[0].tolist() == [9, 7]
    assert call(Y, IDS)[0].tolist() == [45, 25]


def test_without_an_op_arguments_keep_their_places_and_float_keywords_follow():
    call = OnArrays(picked, (X, 2), {"ids": IDS, "shift": Y})
    assert names(call) == ["x", "times", "shift"]
    assert call(*call.args)[0].tolist() == [14, 22]
    assert call.flat(Y, X)[0].tolist() == [41, 22]


def test_split_varies_only_the_chosen_floats_and_drops_integer_results():
    function, variables, constants = OnArrays(picked, (X, 2, IDS), {"shift": Y}).split([2, 3])
    assert [x.tolist() for x in variables + constants] == [[10, 20], [1, 2], [1, 0]]
    (result,) = function([X], constants)
    assert result.tolist() == [5, 4]


@pytest.mark.parametrize("keyword", ["x", "no name"])
def test_a_keyword_need_not_be_fit_to_name_a_parameter(keyword):
    call = OnArrays(lambda x, /, **more: x + more[keyword], (X,), {keyword: Y})
    assert call(*call.args).tolist() == [11, 22]


def test_an_annotation_that_only_a_type_checker_knows_is_no_obstacle():
    def double(x: Unimported):  # noqa: F821
        return 2 * x

    assert OnArrays(double, (X,), {})(Y).tolist() == [20, 40]
