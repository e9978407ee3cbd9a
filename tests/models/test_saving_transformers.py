"""Float saves, opened by the installed transformers."""

import json

import jax
import numpy as np
import pytest

import moe_jax as mj
from moe_jax.checkpoints.locate import shipped_configs
from tests.models.helpers import copy_of, expected, forward, relative_error

transformers = pytest.importorskip("transformers", reason="needs the parity extra")
torch = pytest.importorskip("torch", reason="needs the parity extra")

TOKENS = expected("deepseek_v3")[0]
SMALL = {
    "vocab_size": 67,
    "hidden_size": 32,
    "intermediate_size": 16,
    "moe_intermediate_size": 8,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "n_routed_experts": 16,
}


def opened(model, folder):
    mj.save(model, folder)
    theirs, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True
    )
    assert not any(report.values()), report
    return theirs


def assert_same_logits_once_trained(model, folder):
    noise = np.random.default_rng(0)
    model = jax.tree.map(lambda a: np.asarray(a) + noise.normal(0, 0.1, a.shape).astype("f"), model)
    with torch.no_grad():
        logits = opened(model, folder)(torch.tensor(TOKENS)).logits.numpy()
    assert relative_error(forward(model, TOKENS), logits) < 1e-5


@pytest.mark.parametrize(
    ("name", "changes", "options"),
    [
        ("deepseek_v3", {"tie_word_embeddings": True}, {}),
        ("glm4_moe_lite", {}, {"num_layers": 1}),
        ("granitemoe", {}, {}),
    ],
)
def test_a_checkpoint(name, changes, options, tmp_path):
    model = mj.load(copy_of(name, tmp_path, **changes), **options)
    assert_same_logits_once_trained(model, tmp_path / "saved")


@pytest.mark.parametrize("name", ["kimi-k2", "deepseek-v2-lite"])
def test_random_weights_from_a_shipped_config(name, tmp_path):
    config = json.loads(shipped_configs()[name].read_text()) | SMALL
    (tmp_path / "config.json").write_text(json.dumps(config))
    model = mj.load(tmp_path / "config.json", random_weights=True, num_layers=2, dtype="float32")
    assert_same_logits_once_trained(model, tmp_path / "saved")


def test_the_dtype_is_the_models(tmp_path):
    model = mj.load(copy_of("granitemoe", tmp_path), dtype="bfloat16", num_layers=1)
    table = opened(model, tmp_path / "saved").get_input_embeddings().weight.detach()
    assert table.dtype == torch.bfloat16
    np.testing.assert_array_equal(table.float(), np.float32(model.head.kernel[...]).T)
