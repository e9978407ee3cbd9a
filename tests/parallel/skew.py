import json

from safetensors.numpy import load_file, save_file

from tests.models.helpers import copy_of

BIAS = "model.layers.1.mlp.gate.e_score_correction_bias"


def skewed_copy(parent, favoured):
    """The saved DeepSeek-V3, with a routing bias under which only `favoured` experts are picked."""
    folder = copy_of("deepseek_v3", parent)
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    path = folder / index["weight_map"][BIAS]
    tensors = load_file(path)
    tensors[BIAS][list(favoured)] += 10
    save_file(tensors, path)
    return folder
