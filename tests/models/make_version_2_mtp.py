"""Checkpoints with a multi-token-prediction layer, and transformers' logits for that layer.

As a program, it shows how checkpoints/version_2_mtp was written. That folder stands for the models
that users have saved, so it is never written again.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.torch import save_file
from transformers.modeling_layers import MtpModel

import moe_jax as mj
from tests.models.make_checkpoints import CONFIGS, save
from tests.models.make_quantized import tensors_of


def save_as_published(folder, settings):
    """A model of one more layer, whose last becomes the predictor, with the usual copies."""
    count, hidden = settings["num_hidden_layers"], settings["hidden_size"]
    save(folder, settings | {"num_hidden_layers": count + 1})
    tensors, layer = tensors_of(folder), f"model.layers.{count}"
    added = {name: torch.rand(hidden) + 0.5 for name in ("enorm", "hnorm", "shared_head.norm")}
    added["eh_proj"] = torch.randn(hidden, 2 * hidden) * hidden**-0.5
    added["embed_tokens"] = tensors["model.embed_tokens.weight"]
    added["shared_head.head"] = tensors["lm_head.weight"]
    tensors |= {f"{layer}.{name}.weight": value for name, value in added.items()}
    save_file({k: v.clone() for k, v in tensors.items()}, folder / "model.safetensors")
    config = json.loads((path := folder / "config.json").read_text())
    config |= {k: v[:count] for k, v in config.items() if k.endswith("_types")}
    config.pop("num_mtp_layers", None)
    config |= {"num_hidden_layers": count, "num_nextn_predict_layers": 1}
    path.write_text(json.dumps(config))
    return folder


@torch.no_grad()
def their_logits(folder, tokens):
    """The model's, and the predictor's."""
    eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, **eager)
    config, tokens = model.config, torch.tensor(tokens)
    # transformers knows only the layer's number in the full-size releases.
    model._keys_to_ignore_on_load_unexpected = [rf"model\.layers\.{config.num_hidden_layers}\..*"]
    if config.model_type == "deepseek_v32":  # Nor does it expect this type to have one.
        config.num_mtp_layers, config.mtp_mlp_layer_types = 1, ["sparse"]
        config.mtp_layer_types = ["indexed_attention"]
    predictor = MtpModel.from_pretrained(model, device_map={"": "cpu"}).eval()
    states = model.model(input_ids=tokens, use_cache=False).last_hidden_state
    positions = torch.arange(1, tokens.shape[1])[None]
    drafts = predictor.forward_layer(0, states[:, :-1], positions, None, input_ids=tokens[:, 1:])
    return model.lm_head(states).numpy(), model.lm_head(drafts).numpy()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as parent:
        source = save_as_published(Path(parent), CONFIGS["deepseek_v32"] | {"num_hidden_layers": 1})
        tokens = np.random.default_rng(0).integers(67, size=(2, 21))
        logits, drafts = their_logits(source, tokens)
        mj.save(mj.load(source, mtp=True), folder := Path(sys.argv[1]))
    np.savez(folder / "expected.npz", tokens=tokens, logits=logits, mtp_logits=drafts)
