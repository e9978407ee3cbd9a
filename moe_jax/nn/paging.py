"""Where the tokens of one step sit in their sequences and in the paged cache."""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int


@dataclasses.dataclass(frozen=True)
class Placement:
    sequence: Int[Array, " T"]
    position: Int[Array, " T"]  # Negative for padding.

    @property
    def is_token(self) -> Bool[Array, " T"]:
        return self.position >= 0

    def slots(
        self, block_table: Int[Array, "B _"], num_pages: int, page_size: int
    ) -> Int[Array, " T"]:
        """Cache slots; -1, which writes nothing, for padding and for tokens with no page."""
        page = block_table.at[self.sequence, self.position // page_size].get(
            mode="fill", fill_value=-1, wrap_negative_indices=False
        )
        slots = page * page_size + self.position % page_size
        return jnp.where((page >= 0) & (page < num_pages), slots, -1)


def place(
    num_tokens: int,
    block_table: Int[Array, "B _"],
    kv_lens: Int[Array, " B"],
    q_lens: Int[Array, " B"] | None,
) -> Placement:
    """Places packed tokens at the ends of their sequences."""
    check_integers("block_table", block_table, ("B", "pages"))
    for name, lens in (("kv_lens", kv_lens), ("q_lens", q_lens)):
        if lens is not None:
            check_integers(name, lens, ("B",))
            if len(lens) != len(block_table):
                raise ValueError(
                    f"{name} has {len(lens)} sequences but block_table has {len(block_table)}"
                )
    token = jnp.arange(num_tokens)
    if q_lens is None:
        if num_tokens != len(kv_lens):
            raise ValueError(
                f"without q_lens each sequence takes one token, got {num_tokens} tokens "
                f"for {len(kv_lens)} sequences"
            )
        return Placement(token, kv_lens - 1)
    ends = jnp.cumsum(q_lens)
    sequence = jnp.sum(token[:, None] >= ends[:-1], axis=1)
    position = token + (kv_lens - ends)[sequence]
    return Placement(sequence, jnp.where(token < ends[-1], position, -1))


def check_integers(name: str, array: Array, axes: tuple[str, ...]) -> None:
    if array.ndim != len(axes) or 0 in array.shape or not jnp.issubdtype(array.dtype, jnp.integer):
        raise ValueError(
            f"{name} must be a non-empty integer array of shape [{', '.join(axes)}], "
            f"got {array.dtype}{list(array.shape)}"
        )
