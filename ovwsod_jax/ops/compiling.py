"""What we tell the compiler."""

import functools
import platform

import jax
from jax import lax
from jaxtyping import Array

# XLA would hand products and convolutions to YNNPACK. On x86 its own take a quarter less time.
_X86 = {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_REDUCE"}

# For whole programs only: JAX refuses options inside another compiled function.
jit = functools.partial(jax.jit, compiler_options=_X86 if platform.machine() == "x86_64" else {})


@jax.jit
def written(x: Array) -> Array:
    """`x`, which a CPU computes in this shape, as it does its gradient.

    Fused with a reshape or a transposition, a loop there loses its vector instructions.
    """
    return lax.platform_dependent(x, cpu=lax.optimization_barrier, default=lambda x: x)
