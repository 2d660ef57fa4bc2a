"""Keras's layers on its PyTorch backend, for `refgrad conform examples/adapters/keras_adapter.py`.

Each layer is built for the case, and called with the case's arrays in place of its weights.
"""

import os

os.environ["KERAS_BACKEND"] = "torch"  # read when Keras is imported

from keras import layers
from torch_adapter import by_autograd


def require(condition, lacking):
    if not condition:
        raise NotImplementedError(f"Keras lacks {lacking}")


def stateless(layer_type, x, weights=(), call=None, **config):
    """The layer's output, and the new values of the variables that it does not train."""
    require(x.numel(), "layers on empty arrays")
    layer = layer_type(dtype=str(x.dtype).removeprefix("torch."), **config)
    layer.build(tuple(x.shape))
    weights = [w for w in weights if w is not None]
    shapes = [tuple(variable.shape) for variable in layer.trainable_variables]
    require(shapes == [tuple(w.shape) for w in weights], "weights of these shapes")
    state = [variable.value for variable in layer.non_trainable_variables]
    return layer.stateless_call(weights, state, x, **(call or {}))


def apply(*args, **config):
    return stateless(*args, **config)[0]


def of_rank(name, x, rank):
    require(1 <= rank <= 3 and x.ndim == rank + 2, "this rank")
    return getattr(layers, name.format(rank))


def named(padding):
    require(padding in ("SAME", "VALID"), "this padding")
    return padding.lower()


def dense(x, w, b=None):
    require(x.ndim > 1, "a dense layer without a batch")
    return apply(layers.Dense, x, [w, b], units=w.shape[-1], use_bias=b is not None)


def conv(x, w, *, strides=1, padding="SAME", dilation=1, groups=1):
    require(1 in (strides, dilation), "strides together with dilation")
    window = tuple(w.shape[:-2])
    return apply(
        of_rank("Conv{}D", x, len(window)),
        x,
        [w],
        filters=w.shape[-1],
        kernel_size=window,
        strides=strides,
        padding=named(padding),
        dilation_rate=dilation,
        groups=groups,
        use_bias=False,
    )


def conv_transpose(lhs, rhs, strides, padding, *, transpose_kernel=False):
    window = tuple(rhs.shape[:-2])
    kernel = rhs if transpose_kernel else rhs.flip(list(range(len(window)))).mT
    return apply(
        of_rank("Conv{}DTranspose", lhs, len(window)),
        lhs,
        [kernel],
        filters=kernel.shape[-2],
        kernel_size=window,
        strides=strides,
        padding=named(padding),
        use_bias=False,
    )


def pool(name, x, window, strides, padding):
    layer_type = of_rank(name, x, len(window))
    return apply(layer_type, x, pool_size=window, strides=strides or 1, padding=named(padding))


def max_pool(x, window_shape, strides=None, padding="VALID"):
    return pool("MaxPooling{}D", x, window_shape, strides, padding)


def avg_pool(x, window_shape, strides=None, padding="VALID", count_include_pad=True):
    require(padding == "VALID" or not count_include_pad, "padding that counts")
    return pool("AveragePooling{}D", x, window_shape, strides, padding)


def global_avg_pool(x):
    return apply(of_rank("GlobalAveragePooling{}D", x, x.ndim - 2), x)


def adaptive_avg_pool(x, output_shape):
    layer_type = of_rank("AdaptiveAveragePooling{}D", x, len(output_shape))
    return apply(layer_type, x, output_size=output_shape)


def softmax(x, axis=-1, where=None):
    require(axis is not None, "axis=None")
    mask = None if where is None else where.expand(x.shape)
    return apply(layers.Softmax, x, call={"mask": mask}, axis=axis)


def layer_norm(x, scale=None, bias=None, *, axis=-1, epsilon=1e-6):
    config = {"scale": scale is not None, "center": bias is not None, "epsilon": epsilon}
    return apply(layers.LayerNormalization, x, [scale, bias], axis=axis, **config)


def rms_norm(x, scale=None, *, axis=-1, epsilon=1e-6):
    return apply(layers.RMSNormalization, x, [scale], axis=axis, epsilon=epsilon)


def batch_norm(x, scale, bias, *, axis=-1, epsilon=1e-5):
    """Without momentum, the moving statistics are the batch's."""
    config = {"axis": axis, "epsilon": epsilon, "momentum": 0.0}
    return stateless(layers.BatchNormalization, x, [scale, bias], {"training": True}, **config)


def group_norm(x, scale, bias, *, num_groups, epsilon=1e-6):
    return apply(layers.GroupNormalization, x, [scale, bias], groups=num_groups, epsilon=epsilon)


def l2_normalize(x, *, axis=-1):
    return apply(layers.UnitNormalization, x, axis=axis)


OPS = {
    function.__name__: by_autograd(function)
    for function in (
        *(dense, conv, conv_transpose, max_pool, avg_pool, global_avg_pool, adaptive_avg_pool),
        *(softmax, layer_norm, rms_norm, batch_norm, group_norm, l2_normalize),
    )
}
