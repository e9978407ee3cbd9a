"""Models with DeepSeek Sparse Attention: their configs, their files, and serving them."""

import jax
import numpy as np
import pytest

import moe_jax as mj
from moe_jax.checkpoints.locate import shipped_configs
from moe_jax.models.config import read_config
from tests.models.helpers import copy_of, expected, loaded
from tests.models.test_saving import assert_same_weights


def test_glm_5_2_has_indexers_in_the_published_layers():
    config = read_config(shipped_configs()["glm-5.2"]).with_mtp()
    assert set(range(78)) - config.index_sharers == {0, 1, *range(2, 75, 4)}
    assert config.mtp.indexer == mj.nn.Indexer(2048, 32, 128, rope_interleaved=True)


@pytest.mark.parametrize(
    ("keys", "sharers"),
    [
        ({}, set()),
        ({"index_topk_freq": 3}, {2, 3}),
        ({"index_topk_freq": 3, "index_topk_pattern": "FSFFS"}, {1, 4}),
        ({"index_topk_pattern": ["full"] * 4 + ["shared"]}, {4}),
        ({"index_topk_pattern": "FSSSS", "indexer_types": ["full"] * 5}, set()),
    ],
)
def test_the_most_explicit_key_says_which_layers_share(keys, sharers, tmp_path):
    unlisted = dict.fromkeys(["indexer_types", "layer_types", "mlp_layer_types"], ...)
    folder = copy_of("glm_moe_dsa", tmp_path, num_hidden_layers=5, **unlisted | keys)
    assert read_config(folder / "config.json").index_sharers == sharers


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"indexer_types": ["shared", "full"]}, "indexer_types must be such that the first layer"),
        (
            {"indexer_types": ..., "index_topk_freq": 2, "index_skip_topk_offset": 0},
            "index_skip_topk_offset must be such that the first layer",
        ),
        ({"indexer_types": ..., "index_topk_pattern": "FX"}, "index_topk_pattern must be a list"),
        ({"indexer_rope_interleave": False}, "indexer_rope_interleave must be true"),
        ({"index_head_dim": 6}, "index_head_dim must be an integer from 8"),
        ({"q_lora_rank": None}, "q_lora_rank must be positive"),
        ({"indexer_types": ["full", "full"]}, r"layers\.1\.self_attn\.indexer\..* is missing"),
        ({"model_type": "deepseek_v3"}, r"layers\.0\.self_attn\.indexer\..* has no use for it"),
    ],
)
def test_a_config_that_cannot_be_meant_is_refused(keys, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        mj.load(copy_of("glm_moe_dsa", tmp_path, **keys))


def test_a_layer_that_is_told_to_share_leaves_its_stored_indexer_unread(tmp_path):
    changes = {"model_type": "glm_moe_dsa", "index_topk_pattern": "FS"}
    first, second = mj.load(copy_of("deepseek_v32", tmp_path, **changes)).blocks
    assert second.attention.indexer is None
    assert_same_weights(first, loaded("deepseek_v32").blocks[0])


def test_the_heads_weights_stay_float32():
    indexer = loaded("glm_moe_dsa", dtype="bfloat16").blocks[0].attention.indexer
    assert (indexer.head_weights.kernel.dtype, indexer.k.kernel.dtype) == ("float32", "bfloat16")


@pytest.mark.slow
def test_devices_with_requests_of_their_own_draw_transformers_tokens():
    mesh = jax.make_mesh((2,), ("data",), devices=jax.devices()[:2])
    engine, (tokens, logits) = mj.Engine(loaded("glm_moe_dsa", mesh=mesh)), expected("glm_moe_dsa")
    made = engine.generate(tokens.tolist(), max_tokens=1, logprobs=0)
    wanted = np.max(jax.nn.log_softmax(logits[:, -1]), axis=-1)
    np.testing.assert_allclose([c.logprobs[0].logprob for c in made], wanted, atol=1e-4)
