"""On several devices the rule gives the gradient that it gives on one."""

from functools import partial
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from refgrad.certifier.checks.agreement import agreement
from refgrad.certifier.checks.batches import check_batch
from refgrad.certifier.findings.certificate import Certificate
from refgrad.certifier.tracing.failures import Raised, users_code
from refgrad.certifier.tracing.program import with_pullback
from refgrad.certifier.trial import Trial

AXIS = "devices"


def check(trial: Trial) -> Certificate:
    devices = np.array(jax.local_devices(backend=trial.subject.device.platform))
    if devices.size < 2:
        return Certificate(
            reason="the sharding check needs several devices. To simulate four, call "
            'jax.config.update("jax_num_cpu_devices", 4) before JAX starts.'
        )
    parts = (
        partial(_under_shard_map, mesh=Mesh(devices, AXIS)),
        partial(_under_jit, devices=devices, kind=AxisType.Auto),
        partial(_under_jit, devices=devices, kind=AxisType.Explicit),
    )
    return next((r for r in (part(trial) for part in parts) if r.findings), Certificate())


def _under_shard_map(trial: Trial, mesh: Mesh) -> Certificate:
    def on_one_device(variables: list, constants: list) -> list:
        block, *replicated = variables
        return [
            y[None] for y in trial.subject.function.function([block[0], *replicated], constants)
        ]

    specs = [PartitionSpec(AXIS)] + [PartitionSpec()] * (len(trial.variables) - 1)
    batched = jax.shard_map(
        on_one_device, mesh=mesh, in_specs=(specs, PartitionSpec()), out_specs=PartitionSpec(AXIS)
    )
    cause = "wrong under shard_map: the cotangent of a replicated argument needs a psum"
    return check_batch("sharding", trial, mesh.size, batched, cause, partial(jax.set_mesh, mesh))


def _under_jit(trial: Trial, devices: np.ndarray, kind: AxisType) -> Certificate:
    """The first array is split along its first axis that can be, and the others are replicated."""
    shape = trial.inputs.leaves[0].shape
    splits = [
        (a, n)
        for a, size in enumerate(shape)
        for n in range(devices.size, 1, -1)
        if size and size % n == 0
    ]
    if not splits:
        return Certificate()
    axis, count = splits[0]
    mesh = Mesh(devices[:count], AXIS, axis_types=(kind,))
    first, *others = trial.variables
    first = jax.device_put(first, NamedSharding(mesh, PartitionSpec(*[None] * axis, AXIS)))
    args = [first, *others], trial.constants
    function = trial.subject.function.unjitted

    def pull(variables: list, constants: list, cotangents: list) -> Any:
        if kind is AxisType.Explicit:
            results = jax.eval_shape(function, variables, constants)
            cotangents = [
                jax.sharding.reshard(g, y.sharding.spec) for g, y in zip(cotangents, results)
            ]
        return with_pullback(function)(variables, constants, cotangents)[1]

    with jax.set_mesh(mesh):
        try:
            with users_code():
                jax.eval_shape(function, *args)
        except Raised:  # the function itself refuses this sharding, so it needs no gradient
            return Certificate()
        cotangents = trial.cotangent_arrays(trial.cotangents[0])
        with users_code():
            got = jax.jit(pull)(*args, cotangents)
    (expected,) = trial.rule(trial.cotangents[:1])
    cause = f"the gradient differs when axis {axis} is sharded ({kind.name.lower()} mesh)"
    return agreement("sharding", trial, trial.inputs.pack(got, dual=True), expected, cause)
