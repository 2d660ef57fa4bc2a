"""The limits of the device, as measured."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from refgrad.bench.timing import interleaved


@dataclass(frozen=True)
class Machine:
    device: str
    bytes_per_second: float
    flops_per_second: float

    @classmethod
    def measure(cls) -> Machine:
        """A streaming pass and a large matrix product, in float32."""
        (device,) = jnp.zeros(()).devices()
        side = 1536 if device.platform == "cpu" else 8192
        x = jnp.ones((side, side), jnp.float32)
        stream, product = jax.jit(jnp.negative), jax.jit(jnp.matmul)
        seconds = interleaved({"stream": lambda: stream(x), "product": lambda: product(x, x)})
        return cls(
            device.device_kind, 2 * x.nbytes / seconds["stream"], 2 * side**3 / seconds["product"]
        )

    def least_seconds(self, data: float, flops: float) -> float:
        return max(data / self.bytes_per_second, flops / self.flops_per_second)
