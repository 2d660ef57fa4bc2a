import jax


@jax.custom_vjp
def square(x):
    if len(x) == 3:
        raise ValueError("three")
    return x * x


square.defvjp(lambda x: (square(x), x), lambda x, g: ((2 * g * x).at[4:].set(0),))
