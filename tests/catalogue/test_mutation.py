"""Each op's own cases refute every planted fault that changes its gradient."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np

from refgrad.certifier import Certifier
from refgrad.certifier.trial import Trial
from refgrad.core.calls import OnArrays
from refgrad.core.dtypes import is_inexact
from refgrad.core.partition import partition
from tests.catalogue import every_rule, typical


def zero_one(g):
    first = jnp.argmax(g.ravel() != 0) if g.size else 0
    return jnp.where(jnp.arange(g.size).reshape(g.shape) == first, 0, g)


FAULTS = {"0.1% scale": lambda g: g * 1.001, "sign": jnp.negative, "one zero": zero_one}


def mutants(floats, names):
    """For each mutant's name, the faults that it plants: {operand: its faulty cotangent}."""
    found = {}
    for (i, name), (kind, fault) in itertools.product(enumerate(names), FAULTS.items()):
        found[kind, name] = lambda gs, i=i, fault=fault: {i: fault(gs[i])}
    for i, j in itertools.combinations(range(len(floats)), 2):
        if jax.typeof(floats[i]) == jax.typeof(floats[j]):
            found["swap", names[i], names[j]] = lambda gs, i=i, j=j: {i: gs[j], j: gs[i]}
    return found


def with_mutants(call, rebuild, faults):
    """One function for all the mutants, chosen by a number, so that it is compiled once."""

    def backward(which, gs):
        mutated = list(gs)
        for number, fault in enumerate(faults):
            for i, g in fault(gs).items():
                mutated[i] = jnp.where(which == number, g, mutated[i])
        return mutated, None

    plant = jax.custom_vjp(lambda floats, which: floats)
    plant.defvjp(lambda floats, which: (floats, which), backward)
    return lambda floats, which: call(*rebuild(plant(floats, which)))


@every_rule
def test_mutants_are_killed(rule):
    dtype, alive, killed = typical(rule)[1], set(), set()
    for case in rule.op.cases_for(dtype):
        call = OnArrays(rule.function, *case.draw(dtype), rule.op)
        floats, rebuild = partition(call.args, is_inexact)
        names = [
            name
            for name, arg in zip(call.__signature__.parameters, call.args)
            for x in jax.tree.leaves(arg)
            if is_inexact(x)
        ]
        faults = {name: f for name, f in mutants(floats, names).items() if name not in killed}
        if not faults:
            continue
        sound = (floats, np.int32(-1))
        certifier = Certifier(with_mutants(call, rebuild, list(faults.values())), sound)
        trial = Trial(certifier.doubles, sound, seed=0)
        right = trial.rule(trial.cotangents)
        for number, name in enumerate(faults):
            mutant = (floats, np.int32(number))
            got = Trial(certifier.doubles, mutant, seed=0).rule(trial.cotangents)
            if np.array_equal(got, right, equal_nan=True):
                continue
            refuted = any(f.check == "gradient" for f in certifier(mutant).findings)
            (killed if refuted else alive).add(name)
    assert alive <= killed
