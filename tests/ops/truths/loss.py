import mpmath as mp

from tests.ops.accuracy import Truth
from tests.ops.truths.activation import sigmoid, softplus


def binary_slope(x, label):
    if abs(x) < 1:
        return (0.5 - label) + mp.tanh(x / 2) / 2
    return (1 - label) - sigmoid(-x) if x > 0 else sigmoid(x) - label


def huber_slope(x, target):
    return mp.mpf(max(min(x - target, 1), -1))


TRUTHS = [
    Truth(
        "sigmoid_binary_cross_entropy",
        lambda x, label: softplus(x) - label * x,
        [binary_slope, lambda x, label: -x],
        # Next to a label this small, a sigmoid that has underflowed would still be visible.
        lambda x, label: label == 0 or abs(label) > 2**-100,
    ),
    Truth(
        "squared_error",
        lambda x, target: (x - target) ** 2,
        [lambda x, target: 2 * (x - target), lambda x, target: 2 * (target - x)],
    ),
    Truth(
        "huber_loss",
        lambda x, target: x - target,
        [huber_slope, lambda x, target: huber_slope(target, x)],
    ),
]
