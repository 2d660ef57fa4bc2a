"""What to do about a NaN, by the op that made it."""

from collections.abc import Sequence

from refgrad.certifier.origins.zeros import Unstopped

# By the name of JAX's function or operation: where it fails, and the op that is right there.
REPLACEMENTS = {
    "norm": ("norm", "at 0"),
    "std": ("std", "where all entries are equal"),
    "hypot": ("hypot", "at the origin"),
    "atan2": ("arctan2", "at the origin"),
    "softmax": ("softmax", "in a fully masked row"),
    "log_softmax": ("log_softmax", "in a fully masked row"),
    "logsumexp": ("logsumexp", "in a fully masked row"),
    "logaddexp": ("logaddexp", "at -inf"),
    "xlogy": ("xlogy", "at 0"),
    "eigh": ("hermitian_function", "at repeated eigenvalues"),
    "svd": ("polar", "at repeated singular values"),
}
AT_THE_EDGE = {
    "sqrt": "For a length or a deviation, refgrad.norm and refgrad.std have the slope 0 at 0",
    "log": "For x * log(y), refgrad.xlogy is right at 0",
    "acos": "At 1 and -1, take the angle from refgrad.arctan2",
}
BEYOND_IT = {
    "exp": "keep the exponent small: refgrad.softplus, sigmoid and logsumexp do not overflow",
    "cholesky": "the matrix is not positive definite in this dtype: add to its diagonal",
    "gather": "an index is out of bounds: clip it, or give the gather a fill_value",
    "convert_element_type": "scale the value down, or keep it in a dtype of a wider range",
}
FOR_PADDING = "replace the NaN before any arithmetic, as in where(ok, x, 0), and mask the result"
FOR_UNWRITTEN = "mask the last block with where, not by multiplying, and write a buffer before use"
GUARDED = "where(ok, f(where(ok, x, 1)), 0)"


def for_nan(names: Sequence[str], unstopped: Unstopped | None, is_slope: bool) -> str:
    """`names` are those of the function around the op, if it has one, and of the op."""
    if found := next(filter(None, map(REPLACEMENTS.get, names)), None):
        return f"use refgrad.{found[0]}, which is right {found[1]}"
    if unstopped and unstopped.op == "select_n":
        return f"guard the input too, as in {GUARDED}"
    if names[-1] in BEYOND_IT or not (unstopped or is_slope):
        return BEYOND_IT.get(names[-1], "keep the input inside the op's domain and range")
    general = f"keep the input off that point, as in {GUARDED}"
    return ". ".join(filter(None, [general, AT_THE_EDGE.get(names[-1])]))
