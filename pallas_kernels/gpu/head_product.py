"""The first stage of post-projection on Hopper: each head's output times that head's matrix."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float

from pallas_kernels.gpu import warpgroup as wg
from pallas_kernels.gpu.registers import store_rows
from pallas_kernels.gpu.warpgroup import Ref, plgpu

TILE = 64  # tokens, and the step that must divide L and V
MOST_RANK = 512


def head_product(
    attention: Float[Array, "T N L"], w_uv: Float[Array, "N L V"]
) -> Float[Array, "T N*V"]:
    """Both operands share a 16-bit dtype, and 8 divides T.

    A block's operands fit in shared memory whole, so all its copies start at once, and with few
    tokens the time is that of reading `w_uv`.
    """
    (tokens, heads, rank), width = attention.shape, w_uv.shape[2]
    columns = 2 * TILE if width % (2 * TILE) == 0 else TILE
    steps = rank // TILE

    def multiply(x: Ref, w: Ref, out: Ref, x_held: Ref, w_held: Ref, loaded: Ref) -> None:
        head, top = lax.axis_index("head"), lax.axis_index("tokens") * TILE
        left = lax.axis_index("columns") * columns
        for i in range(steps):
            w_part = w.at[head, pl.ds(i * TILE, TILE), pl.ds(left, columns)]
            x_part = x.at[pl.ds(top, TILE), pl.ds(head * rank + i * TILE, TILE)]
            plgpu.copy_gmem_to_smem(w_part, w_held.at[i], loaded.at[i])
            plgpu.copy_gmem_to_smem(x_part, x_held.at[i], loaded.at[i])

        def products(acc: Ref) -> Array:
            for i in range(steps):
                plgpu.barrier_wait(loaded.at[i])
                plgpu.wgmma(acc, x_held.at[i], w_held.at[i])
            return acc[...]

        values = pl.run_scoped(products, plgpu.ACC((TILE, columns), jnp.float32)).astype(out.dtype)
        store_rows(out, values, origin=(top, head * width + left), rows=(0, tokens))

    return plgpu.kernel(
        multiply,
        out_type=jax.ShapeDtypeStruct((tokens, heads * width), w_uv.dtype),
        scratch_types=[
            wg.operand_buffer((steps, TILE, TILE), w_uv.dtype),
            wg.operand_buffer((steps, TILE, columns), w_uv.dtype),
            plgpu.Barrier(num_arrivals=2, num_barriers=steps),
        ],
        grid=(pl.cdiv(tokens, TILE), heads, width // columns),
        grid_names=("tokens", "head", "columns"),
        kernel_name="head_product",
        compiler_params=wg.compiler_params(),
    )(attention.reshape(tokens, heads * rank), w_uv)
