from safetensors.numpy import load_file, save_file

import moe_jax as mj
from tests.models.helpers import copy_of

BIAS = "model.layers.1.mlp.gate.e_score_correction_bias"


def skewed_copy(parent, favoured, name="deepseek_v3"):
    """A saved checkpoint, with a routing bias under which only `favoured` experts are picked."""
    folder = copy_of(name, parent)
    path = next(path for path in folder.glob("*.safetensors") if BIAS in load_file(path))
    tensors = load_file(path)
    tensors[BIAS][list(favoured)] += 10
    save_file(tensors, path)
    return folder


def sharing_model(parent):
    """Indices of 2 tokens go from a dense layer to experts, and from experts to both kinds."""
    kinds = ["dense", "sparse", "sparse", "sparse", "dense"]
    changes = {"num_hidden_layers": 5, "mlp_layer_types": kinds, "index_topk_pattern": "FSFSS"}
    changes |= {"index_topk": 2, "initializer_range": 0.3, "indexer_types": ..., "layer_types": ...}
    mj.save(mj.init(copy_of("glm_moe_dsa", parent, **changes)), parent / "sharing")
    return parent / "sharing"
