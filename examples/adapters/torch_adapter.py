"""PyTorch, for `refgrad conform examples/adapters/torch_adapter.py`."""

import functools

import jax
import numpy as np
import torch

from refgrad.bench.pytorch import FUNCTIONS
from refgrad.bench.pytorch.common import dtype_of


def tensor(x):
    if not isinstance(x, np.ndarray | np.generic):
        return x
    portable = np.array(x, np.float32 if x.dtype.name == "bfloat16" else x.dtype)
    return torch.from_numpy(portable).to(dtype_of(x.dtype))


def array(x):
    if x.dtype == torch.bfloat16:
        return array(x.float()).astype("bfloat16")
    return x.numpy(force=True).copy()


def floats(tree):
    tensors = filter(torch.is_tensor, jax.tree.leaves(tree))
    return [x for x in tensors if x.is_floating_point() or x.is_complex()]


def by_autograd(function):
    """A function on tensors as one of the adapter's."""

    @functools.wraps(function)
    def vjp(*args, **options):
        args, values = jax.tree.map(tensor, (args, list(options.values())))
        inputs = [x.requires_grad_() for x in floats((args, values))]
        results = floats(function(*args, **dict(zip(options, values))))

        def pull_back(cotangents):
            # PyTorch's complex gradients are the conjugates of JAX's.
            used = [(y, tensor(g).conj()) for y, g in zip(results, cotangents) if y.requires_grad]
            ys, gs = [y for y, _ in used], [g for _, g in used]
            gradients = torch.autograd.grad(ys, inputs, gs, True, materialize_grads=True)
            return [array(gradient.conj()) for gradient in gradients]

        return [array(y) for y in results], pull_back

    return vjp


def batch_norm(x, scale, bias, *, axis=-1, epsilon=1e-5):
    """The fused kernel's statistics have no gradient, so they are computed apart."""
    y, _, _ = FUNCTIONS["batch_norm"](x, scale, bias, axis=axis, epsilon=epsilon)
    variance, mean = torch.var_mean(x.movedim(axis, -1).flatten(0, -2), 0, correction=0)
    return y, mean, variance


OPS = {name: by_autograd(f) for name, f in (FUNCTIONS | {"batch_norm": batch_norm}).items()}
