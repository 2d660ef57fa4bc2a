"""Normalization, attention and the losses."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from refgrad.bench.pytorch.common import Axis, Functions, axes_of, positions, require


def _one_axis(axis: Axis) -> int:
    require(isinstance(axis, int), "this op over several axes")
    return axis  # type: ignore[return-value]


def _softmax(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x, axis=-1: function(x, _one_axis(axis))


def _on_last_axes(function: Callable[..., Tensor], x: Tensor, axis: Axis, *rest: Any) -> Tensor:
    axes = sorted(axes_of(x, axis))
    last = list(range(-len(axes), 0))
    return function(x.movedim(axes, last), [x.shape[a] for a in axes], *rest).movedim(last, axes)


def _layer_norm(
    x: Tensor, scale: Any = None, bias: Any = None, *, axis: Axis = -1, epsilon: float = 1e-6
) -> Tensor:
    return _on_last_axes(F.layer_norm, x, axis, scale, bias, epsilon)


def _rms_norm(x: Tensor, scale: Any = None, *, axis: Axis = -1, epsilon: float = 1e-6) -> Tensor:
    return _on_last_axes(F.rms_norm, x, axis, scale, epsilon)


def _batch_norm(
    x: Tensor, scale: Tensor, bias: Tensor, *, axis: int = -1, epsilon: float = 1e-5
) -> tuple[Tensor, Tensor, Tensor]:
    """The fused kernel, whose mean and variance have no gradient."""
    require(x.numel(), "statistics of an empty batch")
    y, mean, inverse_deviation = torch.native_batch_norm(
        x.movedim(axis, 1), scale, bias, None, None, True, 0.0, epsilon
    )
    return y.movedim(1, axis), mean.detach(), inverse_deviation.detach() ** -2 - epsilon


def _group_norm(
    x: Tensor, scale: Tensor, bias: Tensor, *, num_groups: int, epsilon: float = 1e-6
) -> Tensor:
    return F.group_norm(x.movedim(-1, 1), num_groups, scale, bias, epsilon).movedim(1, -1)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    scale: Any = None,
    is_causal: bool = False,
) -> Tensor:
    if isinstance(scale, Tensor):
        query, scale = query * scale, 1.0
    if mask is not None:
        bias = mask if bias is None else torch.where(mask, bias, -torch.inf)
    require(bias is None or not is_causal, "causal attention with a bias or a mask")
    q, k, v = (x.transpose(-3, -2) for x in (query, key, value))
    y = F.scaled_dot_product_attention(
        q, k, v, bias, is_causal=is_causal, scale=scale, enable_gqa=q.shape[-3] != k.shape[-3]
    )
    return y.transpose(-3, -2)


def _by_label(function: Callable[..., Tensor], scores: Tensor, labels: Tensor) -> Tensor:
    classes = scores.shape[-1]
    flat = positions(labels, classes).flatten()
    return function(scores.reshape(-1, classes), flat, reduction="none").reshape(labels.shape)


def _softmax_cross_entropy(logits: Tensor, labels: Tensor, axis: Axis = -1) -> Tensor:
    x, t = (y.movedim(_one_axis(axis), -1) for y in torch.broadcast_tensors(logits, labels))
    flat = (y.reshape(-1, x.shape[-1]) for y in (x, t))
    return F.cross_entropy(*flat, reduction="none").reshape(x.shape[:-1])


def _with_integer_labels(logits: Tensor, labels: Tensor, axis: Axis = -1) -> Tensor:
    return _by_label(F.cross_entropy, logits.movedim(_one_axis(axis), -1), labels)


def _linear_cross_entropy(x: Tensor, w: Tensor, labels: Tensor, *, precision: Any = None) -> Tensor:
    return _with_integer_labels(x @ w, labels)


def _elementwise(loss: Callable[..., Tensor], x: Tensor, targets: Any, **options: Any) -> Tensor:
    require(not any(map(torch.is_tensor, options.values())), "a gradient by this parameter")
    targets = torch.zeros_like(x) if targets is None else targets.to(x.dtype)
    return loss(*torch.broadcast_tensors(x, targets), reduction="none", **options)


def _binary_cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return _elementwise(F.binary_cross_entropy_with_logits, logits, labels)


def _huber_loss(predictions: Tensor, targets: Any = None, *, delta: Any = 1.0) -> Tensor:
    return _elementwise(F.huber_loss, predictions, targets, delta=delta)


def _kl_divergence(log_predictions: Tensor, targets: Tensor, axis: Axis = -1) -> Tensor:
    return _elementwise(F.kl_div, log_predictions, targets).sum(axis)


def _cosine_similarity(predictions: Tensor, targets: Tensor, *, axis: Axis = -1) -> Tensor:
    return F.cosine_similarity(predictions, targets, _one_axis(axis), eps=0)


def _ctc_loss(
    logits: Tensor,
    logit_paddings: Tensor,
    labels: Tensor,
    label_paddings: Tensor,
    *,
    blank_id: int = 0,
) -> Tensor:
    require(logits.dtype in (torch.float32, torch.float64), "this op in half precision")
    require((logit_paddings.int().diff() >= 0).all(), "padding between frames")
    frames, lengths = ((padding == 0).sum(-1) for padding in (logit_paddings, label_paddings))
    scores = logits.log_softmax(-1).transpose(0, 1)
    return F.ctc_loss(scores, labels.long(), frames, lengths, blank_id, reduction="none")


FUNCTIONS: Functions = {
    "softmax": _softmax(torch.softmax),
    "log_softmax": _softmax(torch.log_softmax),
    "standardize": lambda x, axis=-1: _layer_norm(x, axis=axis, epsilon=1e-5),
    "layer_norm": _layer_norm,
    "rms_norm": _rms_norm,
    "batch_norm": _batch_norm,
    "group_norm": _group_norm,
    "l2_normalize": lambda x, *, axis=-1: F.normalize(x, dim=axis),
    "dot_product_attention": _attention,
    "cross_entropy": lambda probabilities, targets: -torch.xlogy(targets, probabilities).sum(-1),
    "nll_loss": lambda log_probabilities, labels: _by_label(F.nll_loss, log_probabilities, labels),
    "softmax_cross_entropy": _softmax_cross_entropy,
    "softmax_cross_entropy_with_integer_labels": _with_integer_labels,
    "linear_cross_entropy": _linear_cross_entropy,
    "sigmoid_binary_cross_entropy": _binary_cross_entropy,
    "squared_error": lambda x, targets=None: _elementwise(F.mse_loss, x, targets),
    "huber_loss": _huber_loss,
    "kl_divergence": _kl_divergence,
    "cosine_similarity": _cosine_similarity,
    "ctc_loss": _ctc_loss,
}
