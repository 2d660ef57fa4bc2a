"""What the catalogue's generic tests cannot say about the contractions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import refgrad


def whole_numbers(rng, *shape):
    return rng.integers(-3, 4, shape).astype(np.float32)


def random_einsum(rng):
    """Subscripts with repeats, ellipses and summed-out letters, and operands that broadcast."""
    sizes = dict(zip("abcD", rng.integers(1, 4, 4)))
    terms, operands = [], []
    for _ in range(rng.integers(1, 5)):
        letters = list(rng.choice(list(sizes), rng.integers(4)))
        own = {letter: 1 if rng.random() < 0.2 else size for letter, size in sizes.items()}
        shape, at = [own[letter] for letter in letters], rng.integers(len(letters) + 1)
        if rng.random() < 0.4:
            letters.insert(at, "...")
            shape[at:at] = [(), (2,), (1,), (3, 1), (3, 2)][rng.integers(5)]
        terms.append("".join(letters))
        operands.append(whole_numbers(rng, *shape))
    kept = [letter for letter in rng.permutation(list(sizes)) if letter in "".join(terms)]
    output = "->" + "".join(kept[::2]) + "..." if rng.random() < 0.7 else ""
    return ",".join(terms) + output, operands


@pytest.mark.parametrize("seed", range(30))
def test_einsum_is_the_transpose_of_numpys(seed):
    """The product is linear in each operand, so a partial is its value at a unit array."""
    rng = np.random.default_rng(seed)
    subscripts, operands = random_einsum(rng)
    g = whole_numbers(rng, *np.einsum(subscripts, *operands).shape)
    run = jax.jit(lambda xs: jax.vjp(lambda *xs: refgrad.einsum(subscripts, *xs), *xs)[1](g))
    for i, (x, got) in enumerate(zip(operands, run(operands), strict=True)):
        units = np.eye(x.size).reshape(x.size, *x.shape)
        expected = [
            np.sum(g * np.einsum(subscripts, *operands[:i], unit, *operands[i + 1 :]))
            for unit in units
        ]
        np.testing.assert_array_equal(got.ravel(), expected, err_msg=subscripts)


@pytest.mark.parametrize("output", [(), ([30, ..., 2],), ([],)], ids=str)
def test_einsum_takes_lists_of_integers(output):
    rng = np.random.default_rng(0)
    batch = [...] if output != ([],) else [5]
    arguments = (whole_numbers(rng, 2, 3, 4), [*batch, 30, 0], whole_numbers(rng, 4, 5), [0, 2])
    got, expected = refgrad.einsum(*arguments, *output), np.einsum(*arguments, *output)
    np.testing.assert_array_equal(got, expected)


def test_dense_and_bias_add_against_numpy():
    rng = np.random.default_rng(0)
    x, w, b = whole_numbers(rng, 2, 3, 4), whole_numbers(rng, 4, 3), whole_numbers(rng, 3)
    np.testing.assert_array_equal(refgrad.dense(x, w, b), x @ w + b)
    np.testing.assert_array_equal(refgrad.bias_add(x, b, 1), x + b[:, None])


def test_dense_adds_its_bias_before_rounding():
    x, w, b = jnp.bfloat16([256, 1]), jnp.bfloat16([[1], [1]]), jnp.bfloat16([-256])
    assert refgrad.dense(x, w, b) == 1


@pytest.mark.parametrize(
    "copies",
    [
        lambda ones, x: refgrad.matmul(ones, x),
        lambda ones, x: refgrad.matmul(ones[:, None], x[None, :, None]),
        lambda ones, x: refgrad.dense(ones, jnp.ones((1, 1), x.dtype), x),
        lambda ones, x: refgrad.bias_add(ones, x),
        lambda ones, x: refgrad.einsum("ij,k->ik", ones, x),
        lambda ones, x: refgrad.tensordot(ones, x, 1),
        lambda ones, x: refgrad.outer(ones, x),
        lambda ones, x: refgrad.kron(ones, x),
    ],
)
def test_half_types_accumulate_in_float32(copies):
    y, pull_back = jax.vjp(copies, jnp.ones((1000, 1), jnp.bfloat16), jnp.ones(1, jnp.bfloat16))
    assert y.dtype == jnp.bfloat16
    assert pull_back(jnp.ones_like(y))[1] == 1000


def test_einsum_sums_a_half_type_in_float32():
    assert refgrad.einsum("i->", jnp.ones(1000, jnp.bfloat16)) == 1000


@pytest.mark.parametrize(
    "product",
    [
        refgrad.matmul,
        refgrad.dense,
        lambda a, b, **options: refgrad.tensordot(a, b, 1, **options),
        lambda a, b, **options: refgrad.einsum("ij,jk", a, b, **options),
        lambda a, b, **options: refgrad.dot_general(a, b, (((1,), (0,)), ((), ())), **options),
    ],
)
def test_every_contraction_keeps_the_precision_and_the_half_type(product):
    def run(a, b):
        y, pull_back = jax.vjp(lambda a, b: product(a, b, precision="highest"), a, b)
        return pull_back(y)

    x = jnp.ones((2, 2), jnp.bfloat16)
    lines = jax.jit(run).trace(x, x).lower(lowering_platforms=("cuda",)).as_text().splitlines()
    dots = [line for line in lines if "stablehlo.dot_general" in line]
    assert len(dots) == 3
    for dot in dots:
        assert "[HIGHEST, HIGHEST]" in dot
        assert "(tensor<2x2xbf16>, tensor<2x2xbf16>) -> tensor<2x2xf32>" in dot


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: refgrad.bias_add(x, x[0], 0), r"bias_add: axis 0 needs a bias of shape \(2,\)"),
        (lambda x: refgrad.bias_add(x, x[0], 2), "bias_add: axis 2 is out of bounds"),
        (lambda x: refgrad.einsum("ii->i", x[:1]), "einsum: .* repeats a letter on unequal axes"),
        (lambda x: refgrad.cross(x, x, axis=0), "cross: .* has no 3-vectors"),
        (lambda x: refgrad.dense(x, x), "dense: .*contracting dimensions"),
    ],
)
def test_errors_give_the_cause(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(np.ones((2, 3), np.float32))
