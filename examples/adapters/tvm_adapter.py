"""TVM Relax on the CPU, for `refgrad conform examples/adapters/tvm_adapter.py`.

Relax differentiates scalar functions, so each op is compiled as the sum of its results times their
cotangents. A call that Relax cannot build even without its gradient counts as unsupported.
"""

import functools
import importlib
from types import SimpleNamespace

import jax
import numpy as np
import tvm
from tvm import relax
from tvm.relax import op as R

COMPILED = {}

# TVM 0.27's convolution permutes its sizes with NumPy, and then mistakes NumPy 2.6's integers for
# tensors. In arrays of objects they stay Python's.
importlib.import_module("tvm.topi.nn.conv2d").np = SimpleNamespace(
    **vars(np) | {"array": functools.partial(np.array, dtype=object)}
)


def require(condition, lacking):
    if not condition:
        raise NotImplementedError(f"Relax lacks {lacking}")


def is_array(x):
    return isinstance(x, np.ndarray | np.generic)


def variable(name, x):
    return relax.Var(name, relax.TensorType(x.shape, x.dtype.name))


def build(emit, arrays, results=None):
    """The op on these arrays, or given its `results`, its gradients by the float ones."""
    inputs = [variable(f"x{i}", x) for i, x in enumerate(arrays)]
    cotangents = [variable(f"g{i}", y) for i, y in enumerate(results or [])]
    builder = relax.BlockBuilder()
    with builder.function("main", inputs + cotangents):
        with builder.dataflow():
            y = builder.emit(emit(inputs))
            several = isinstance(y.ty, relax.TupleType)
            ys = [builder.emit(y[i]) for i in range(len(y.ty.fields))] if several else [y]
            if results is None:
                output = builder.emit_output(relax.Tuple(ys))
            else:
                terms = [R.sum(R.multiply(y, g)) for y, g in zip(ys, cotangents)]
                output = builder.emit_output(functools.reduce(R.add, terms))
        builder.emit_func_output(output)
    module, name = builder.get(), "main"
    if results is not None:
        wanted = [v for v, x in zip(module["main"].params, arrays) if x.dtype.kind == "f"]
        module, name = relax.transform.Gradient("main", wanted)(module), "main_adjoint"
    function = relax.VirtualMachine(tvm.compile(module, target="llvm"), tvm.cpu())[name]
    return lambda *arrays: function(*(tvm.runtime.tensor(np.array(x)) for x in arrays))


def by_relax(function):
    """A function on Relax expressions as one of the adapter's."""

    @functools.wraps(function)
    def vjp(*args, **options):
        leaves, structure = jax.tree.flatten((args, list(options.values())))
        arrays = list(filter(is_array, leaves))
        require(all(x.dtype.kind in "fib" for x in arrays), "gradients in this dtype")
        require(all(x.size for x in arrays), "empty tensors")

        def emit(inputs):
            supply = iter(inputs)
            args, values = structure.unflatten([next(supply) if is_array(x) else x for x in leaves])
            return function(*args, **dict(zip(options, values)))

        def compiled(results=None):
            types = [(x.shape, x.dtype) if is_array(x) else x for x in leaves]
            key = (function, structure, *options, *types, results is None)
            if key not in COMPILED:
                COMPILED[key] = build(emit, arrays, results)
            return COMPILED[key]

        try:
            forward = compiled()
        except NotImplementedError:
            raise
        except Exception as error:  # TVM's errors share no narrower class
            raise NotImplementedError("Relax cannot build the forward") from error
        results = [y.numpy() for y in forward(*arrays)]
        require(all(y.dtype.kind == "f" for y in results), "gradients in this dtype")

        def pull_back(cotangents):
            _, gradients = compiled(results)(*arrays, *cotangents)
            return [gradient.numpy() for gradient in gradients]

        return results, pull_back

    return vjp


def shape_of(x):
    return tuple(int(size) for size in x.ty.shape)


def expression(x, like):
    return x if isinstance(x, relax.Expr) else relax.const(x, like.ty.dtype)


def listed(value, count=1):
    return list(value) if isinstance(value, tuple | list) else [value] * count


def unary(function):
    return lambda x: function(x)


def binary(function):
    return lambda x, y: function(expression(x, y), expression(y, x))


def reduction(function):
    def reduced(a, axis=None, *, keepdims=False):
        require(axis != (), "a reduction over no axis")
        return function(a, None if axis is None else listed(axis), keepdims)

    return reduced


def along_one_axis(function):
    def normalized(x, axis=-1):
        require(isinstance(axis, int), "this op over several axes")
        return function(x, axis)

    return normalized


def concatenate(arrays, axis=0):
    require(isinstance(arrays, tuple | list) and axis is not None, "this form of concatenation")
    return R.concat(list(arrays), axis)


def split(ary, indices_or_sections, axis=0):
    cuts, size = indices_or_sections, shape_of(ary)[axis]
    require(isinstance(cuts, int) or all(0 < cut < size for cut in cuts), "cuts out of range")
    return R.split(ary, cuts, axis)


def cross_entropy(probabilities, targets):
    """Relax's op takes logarithms and averages the examples, so it is given one at a time."""
    shape = shape_of(probabilities)
    require(len(shape) == 2 and shape == shape_of(targets), "this op on these shapes")
    rows = (R.split(x, shape[0]) for x in (R.log(probabilities), targets))
    logs, weights = ([relax.TupleGetItem(x, i) for i in range(shape[0])] for x in rows)
    return R.concat(
        [R.reshape(y, (1,)) for y in map(R.nn.cross_entropy_with_logits, logs, weights)]
    )


def nll_loss(log_probabilities, labels):
    require(len(shape_of(log_probabilities)) <= 2, "classes on the last of several axes")
    return R.nn.nll_loss(log_probabilities, labels, reduction="none")


def channels_first(function, x, spans, strides, padding):
    """`function(x, margins)` in NCHW, the only layout in which Relax has these gradients."""
    require(len(shape_of(x)) == 4 and len(spans) == 2, "this gradient but in two dimensions")
    if padding == "SAME":
        sizes = shape_of(x)[1:3]
        totals = [max(span - 1 - (n - 1) % s, 0) for n, span, s in zip(sizes, spans, strides)]
        padding = [(total // 2, total - total // 2) for total in totals]
    require(padding != "SAME_LOWER", "this padding")
    lows, highs = zip(
        *(listed(pair, 2) for pair in listed(0 if padding == "VALID" else padding, 2))
    )
    return R.permute_dims(function(R.permute_dims(x, [0, 3, 1, 2]), lows + highs), [0, 2, 3, 1])


def conv(x, w, *, strides=1, padding="SAME", dilation=1, groups=1):
    strides, dilation = listed(strides, 2), listed(dilation, 2)

    def convolved(x, margins):
        return R.nn.conv2d(x, R.permute_dims(w, [3, 2, 0, 1]), strides, margins, dilation, groups)

    spans = [(k - 1) * d + 1 for k, d in zip(shape_of(w), dilation)]
    return channels_first(convolved, x, spans, strides, padding)


def pool(function, x, window, strides, padding, **options):
    strides = strides or (1, 1)

    def pooled(x, margins):
        return function(x, window, strides, margins, **options)

    return channels_first(pooled, x, window, strides, padding)


def max_pool(x, window_shape, strides=None, padding="VALID"):
    return pool(R.nn.max_pool2d, x, window_shape, strides, padding)


def avg_pool(x, window_shape, strides=None, padding="VALID", count_include_pad=True):
    options = {"count_include_pad": count_include_pad}
    return pool(R.nn.avg_pool2d, x, window_shape, strides, padding, **options)


UNARY = "abs cos exp log negative sigmoid sin sqrt tanh zeros_like ones_like"
BINARY = "add subtract multiply divide power maximum minimum"
FUNCTIONS = {
    **{name: unary(getattr(R, name)) for name in UNARY.split()},
    **{name: binary(getattr(R, name)) for name in BINARY.split()},
    "relu": unary(R.nn.relu),
    "silu": unary(R.nn.silu),
    "astype": lambda x, dtype: R.astype(x, dtype),
    "where": lambda condition, x, y: R.where(condition, expression(x, y), expression(y, x)),
    "full": lambda shape, fill_value: R.full(listed(shape), fill_value),
    "full_like": lambda a, fill_value: R.full_like(a, fill_value),
    "sum": reduction(R.sum),
    "mean": reduction(R.mean),
    "var": reduction(R.variance),
    "cumsum": lambda a, axis=None: R.cumsum(a, axis),
    "triu": lambda m, k=0: R.triu(m, k),
    "transpose": lambda a, axes=None: R.permute_dims(a, axes),
    "concatenate": concatenate,
    "split": split,
    "expand_dims": lambda a, axis: R.expand_dims(a, listed(axis)),
    "reshape": lambda a, shape: R.reshape(a, listed(shape)),
    "broadcast_to": lambda array, shape: R.broadcast_to(array, listed(shape)),
    "matmul": lambda a, b: R.matmul(a, b),
    "softmax": along_one_axis(R.nn.softmax),
    "log_softmax": along_one_axis(R.nn.log_softmax),
    "cross_entropy": cross_entropy,
    "nll_loss": nll_loss,
    "conv": conv,
    "max_pool": max_pool,
    "avg_pool": avg_pool,
}
take_in_range = by_relax(lambda a, indices, axis: R.take(a, indices, axis))


def take(a, indices, axis=None, *, unique_indices=False, indices_are_sorted=False):
    """The gradient writes outside its buffer at a negative axis or an index out of range.

    That would corrupt the worker, and with it the verdicts on later cases.
    """
    size = a.size if axis is None else a.shape[axis]
    indices = np.where(indices < 0, indices + size, indices)
    require(np.all((indices >= 0) & (indices < size)), "a safe gradient for indices out of range")
    return take_in_range(a, indices, axis and axis % a.ndim)


OPS = {name: by_relax(function) for name, function in FUNCTIONS.items()} | {"take": take}
