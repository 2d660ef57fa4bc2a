"""Every number that a verdict depends on, with its reason. None belongs to a single op.

`tests/certifier/test_tolerances.py` has, for each allowance, a rule that needs it.
"""

import jax.numpy as jnp
import numpy as np

from refgrad.certifier.tracing.layout import Leaf, Vector

EPS32 = float(np.finfo(np.float32).eps)
EPS64 = float(np.finfo(np.float64).eps)

# ---------------------------------------------------------------- allowances

ULPS = 4  # what any sound formula may lose
SUM_ULPS = 28  # what a sum may lose besides, of its array's largest element; it runs in float32
LONG_SUM_ULPS = 2**12  # the most that plain autodiff's own summing excuses, in float32
APPROXIMATION = 2.0**-8  # the most that a formula may be off by: half a bfloat16 ulp
FLUSHED = 4  # smallest normal numbers, which underflow in the last few operations may take
SAFETY = 2  # times the largest of a few simulated errors, which the real one may exceed
ESTIMATE_SAFETY = 4  # times an error that is estimated from the data, and not simulated
BIAS = 1.5 * APPROXIMATION  # of a hidden rule: a rounded constant or two, which all elements share
SOLVER_ERROR = 0.01  # of the largest gradient: a solver may stop this far from its limit
SOLVER_GAIN = 8  # or this many times as far as the function's own solver stops

# ---------------------------------------------------------------- limits on the allowances

COARSEST_RESOLUTION = 0.02  # of a certificate; at half of it, a fault starts to show
GROSS = 1 / 16  # of the largest gradient: no mere rounding error
TYPICAL = 0.75  # the quantile of an array's gradients by which an approximation is measured
PROPORTION = 2**6  # times a value's own size, beyond which a neighbour such as -1e9 excuses nothing
RESOLVED = 1 / 16  # of the largest gradient: finite differences must see such an error anywhere
PLAINLY = 64  # times what rounding could do: so large a fault needs no simulation to tell

# ---------------------------------------------------------------- measuring

NUDGE = 2.0**-36  # a relative step that stays in one smooth piece, but that float64 resolves
JITTER = 2.0**-30  # a simulated error that float64 resolves, and that acts linearly
TILT = 2.0**-6  # of a step aimed at a kink: a random part, which breaks the remaining ties
QUICK_STEP = 2.0**-20  # of one plain central difference in float64
FINEST_STEP = 0.62  # of a format's bits, which leaves the rest to show the slope
OTHER_STEPS = 0.75  # times the usual ones, for a second opinion with other rounding errors
AGREEMENT = 1e-6  # of two oracles: six digits are no accident
LOOSE_AGREEMENT = 1e-3  # the least that finite differences must resolve to vouch for autodiff
FAR = 2.0**8  # times an input's size: a result that ignores so long a step does not depend on it

# ---------------------------------------------------------------- cotangents

LARGEST_SCALE, SMALLEST_SCALE = 30, 50  # binary orders by which a cotangent is scaled up and down
SOLVER_SCALE = 20  # down, for a rule that iterates: a mean over a million terms
RUNG = 4  # binary orders between the scales at which a rule is held against autodiff
UNEVEN = 16  # binary orders between a cotangent's large rows and its small ones; twice in float64
SPARSE = (0.4, 0.2, 0.1, 0.05, 0.01)  # shares of a cotangent that are not 0
UNIFORM = (1.0, 0.7)  # as under a sum and a mean; a running sum may be exact under one of them
MARGIN = 2  # binary orders kept clear of a dtype's limits
DWARFED = 2.0**-10  # of a result's largest element; those below get a turn alone

# ---------------------------------------------------------------- effort

LARGE = 2**17  # elements, above which two cotangents are tried at once and not four
LIVE_ROWS = 64  # up to which each count is tried, where a rule may branch on its cotangent
LONG_SUM = 16  # terms, from which even float32 could hide a wrong one
SAMPLES = 12  # of each kind of simulated error
DIRECTIONS = 8  # arrays that finite differences move one at a time; more than that move in groups
EVERY_COORDINATE = 32  # elements of an array, up to which each is moved alone
COORDINATE_BUDGET = 256  # how many elements of a larger array may be
BANDS = 4  # of sizes among a gradient's elements, which finite differences also move apart
GROUPS = 8  # into which a hidden rule's elements are cut, by each of three orders
SMALLEST_GROUP = 8
WITNESSES = 8  # elements that are moved alone once a rule is known to be wrong
AIMED = 24  # kinked elements that get samples of their own
WINDOW = 64  # kinked elements that are examined jointly
RIVALS = 8  # kinked elements whose rivals are sought, and random directions that test convexity
HULL_WORK = 2**24  # elements in all the samples of one search around a kink
FEWEST_HULL_SAMPLES, MOST_HULL_SAMPLES = 4, 128
CALLS = 64  # iterations of a loop in which a rule is judged at its site; more, to explain a fault
PATHS = 16  # sets of arguments, and of results, that a rule with symbolic zeros is tried with

# ---------------------------------------------------------------- cost

# A rule may trade one resource for another, or spend a constant factor on accuracy. It is
# wasteful once a count is this many times autodiff's, and too large to be mere overhead.
WASTEFUL = {"flops": 8.0, "bytes": 4.0, "residual_bytes": 4.0}
OVERHEAD = 2**15


def array_ulps(eps: float) -> float:
    """What rounding may put in any element, relative to its array's largest."""
    return min(ULPS * eps, max(GROSS, eps)) + SUM_ULPS * min(eps, EPS32)


def formula_slack(eps: float) -> float:
    """The relative error of an approximation that is finer than the dtype."""
    return max(array_ulps(min(eps, EPS32)), min(eps / 2, APPROXIMATION))


def approximation(slack: Vector | float, amplification: Vector, typical: Vector | float) -> Vector:
    """Where terms cancel, an approximation keeps their error and not the result's. A simulation
    counts every operation, and an approximation is in one."""
    return slack * np.minimum(amplification / ULPS, typical)


def negligible(eps: float, own: Vector, top: Vector | float) -> Vector:
    """An error that float32 loses beside the largest element, and is small even beside its own."""
    eps = min(eps, EPS32)
    return np.minimum(array_ulps(eps) * top, np.sqrt(eps) * own)


def floor(dtype: np.dtype) -> float:
    """What underflow alone may do. XLA keeps subnormal numbers only in types of a short range."""
    info = jnp.finfo(dtype)
    short = info.minexp > np.finfo(np.float32).minexp
    return FLUSHED * float(info.smallest_subnormal if short else info.tiny)


def formula_floor(leaf: Leaf, top: float) -> float:
    """What underflows still counts, since a larger cotangent lifts it, unless it is dwarfed too."""
    return max(min(floor(leaf.dtype), EPS32 * top), FLUSHED * float(np.finfo(np.float64).tiny))
