"""One turn of a disaggregated model, compiled from shapes alone."""

import re

import jax
import jax.numpy as jnp
from flax import nnx

from moe_jax.checkpoints.loading import abstract_model
from moe_jax.models.distributed import disaggregated
from moe_jax.nn.basic import Frozen
from moe_jax.nn.paging import plan_step
from moe_jax.parallel import Placement, sides
from moe_jax.parallel.exchange import Experts
from moe_jax.parallel.workers import FFNWorkers

PAGES, PAGE_SIZE = 1024, 64


def compile_turn(devices, sessions, tokens, name, **options):
    """Of the last layer, in decoding. Returns it, and the shapes of one device's cache."""
    mesh, workers = jax.sharding.Mesh(devices, (sides.AXIS,)), len(devices) - sessions
    model = abstract_model(name, device_kind=devices[0].device_kind, **options)
    block, count = model.blocks[-1], model.config.moes[-1].num_experts
    stacks = [getattr(block.ffn, name).get_value() for name in ("gate", "up", "down")]
    group = getattr(stacks[0], "group_size", None)
    block.ffn.gate = block.ffn.up = block.ffn.down = None
    block.ffn.exchange = nnx.data(Frozen(FFNWorkers(Placement.even(count, workers), group)))

    def on_each(tree, parts=1):
        def joined(leaf):
            shape = (leaf.shape[0] // parts * mesh.size, *leaf.shape[1:])
            sharding = jax.NamedSharding(mesh, sides.SPLIT)
            return jax.ShapeDtypeStruct(shape, leaf.dtype, sharding=sharding)

        return jax.tree.map(joined, tree)

    def operands():
        cache, lens = block.init_cache(PAGES, PAGE_SIZE, None), jnp.ones(tokens, jnp.int32)
        plan = plan_step(tokens, cache.pages, jnp.zeros((tokens, 8), int), lens, None, None, None)
        return cache, jnp.zeros((tokens, model.config.hidden)), plan

    own = jax.eval_shape(operands)
    flat, (cache, x, plan) = on_each((disaggregated._Flat.of(block), own))
    experts = on_each(Experts(*stacks, group, None), workers)
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        earlier = disaggregated.program(mesh, disaggregated.nobody_waiting).eval_shape(flat, x)
        turn = disaggregated.turn_program(mesh, sessions)
        lowered = turn.lower(flat, cache, x, plan, experts, on_each(earlier, mesh.size))
    return lowered.compile(), own[0]


def schedule(compiled):
    """The program's collectives and conditionals in the order of their launch, with their lines."""
    text = compiled.as_text()
    lines = text[text.index("\nENTRY") :].splitlines()
    kinds = r" (conditional|(?:ragged-)?all-[\w-]+|collective-[\w-]+)\("
    return [(found[1], line) for line in lines if (found := re.search(kinds, line))]
