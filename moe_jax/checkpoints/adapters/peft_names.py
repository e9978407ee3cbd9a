"""What transformers calls the weights that can have adapters, and the routing biases."""

from collections.abc import Sequence
from typing import NamedTuple

from flax import nnx

from moe_jax.checkpoints.weights import StoredWeight, weights_of
from moe_jax.models.decoder import Decoder
from moe_jax.nn.adapter_sites import Site, routing_biases, sites_of


class Names(NamedTuple):
    matrices: list[tuple[Site, StoredWeight]]
    biases: dict[str, nnx.Variable]


def checked_decoder(model: nnx.Module) -> Decoder:
    if not isinstance(model, Decoder):
        raise ValueError(
            f"a PEFT folder is for a whole model from moe_jax.load, not a {type(model).__name__}"
        )
    return model


def names_of(model: Decoder, module: str, experts: Sequence[str]) -> Names:
    """In one of the spellings of the family's `MoENames`."""
    marks = model.config.family.names.router[0], experts[0].format(0)
    last = model.config.settings.size("num_hidden_layers")  # A multi-token-prediction layer's.
    stored = {f"model.layers.{i}.{module}.{m}" for i in range(last + 1) for m in marks}
    stored.add(f"model.layers.{last}.eh_proj.weight")
    weights = {id(weight.variable): weight for weight in weights_of(model, stored)}
    return Names(
        [(s, weights[id(s.weight)]) for s in sites_of(model) if id(s.weight) in weights],
        {weights[id(b)].parts[0].name: b for _, b in routing_biases(model) if id(b) in weights},
    )
