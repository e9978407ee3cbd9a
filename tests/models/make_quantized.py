"""Has llmcompressor and transformers quantize the small checkpoints, and dequantize them again.

`python -m tests.models.make_quantized` rewrites tests/models/quantized. It needs the `parity`
extra and llmcompressor. Beside each checkpoint, `dequantized` holds what its maker reads from it.
"""

import json
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import Fp8Quantize

HERE = Path(__file__).parent
_IN_FP8 = re.compile(r"(?<!eh)(?<!weights)_proj|indexer\.w[qk]")


def group(*targets, **weights):
    return {"targets": [f"re:.*{target}$" for target in targets], "weights": weights}


INT4 = {"num_bits": 4, "strategy": "group", "group_size": 6}
ACTIVATIONS = {"input_activations": {"num_bits": 8, "strategy": "token", "dynamic": True}}
# The source, its dtype, and the config groups. As in Kimi-K2-Thinking, the first has only experts.
COMPRESSED = {
    "int4_experts": ("glm4_moe_lite", torch.bfloat16, [group(r"experts\.\d+\.\w+", **INT4)]),
    "granite": ("granitemoe", torch.float32, [group("_proj", "lm_head", strategy="channel")]),
    "mixed": (
        "deepseek_v3",
        torch.float32,
        [
            group(r"experts\.\d+\.\w+", "lm_head", num_bits=8, strategy="channel") | ACTIVATIONS,
            group("q_a_proj", "with_mqa", type="float", strategy="block", block_structure=[8, 16])
            | ACTIVATIONS,
            group("q_b_proj", num_bits=8, strategy="tensor"),
            group("kv_b_proj", num_bits=4, strategy="channel"),
            group("o_proj", **INT4),
            group(r"shared_experts\.\w+", **INT4) | ACTIVATIONS,
            group(r"mlp\.(up|down)_proj", type="float", strategy="channel") | ACTIVATIONS,
        ],
    ),
}


def tensors_of(folder):
    return {k: v for path in folder.glob("*.safetensors") for k, v in load_file(path).items()}


def write(folder, tensors, config):
    folder.mkdir()
    tensors = {name: tensor.contiguous() for name, tensor in tensors.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")


def save_compressed(folder, source, dtype, groups):
    from compressed_tensors.compressors import ModelCompressor
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier

    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=dtype)
    config_groups = {f"group_{i}": group for i, group in enumerate(groups)}
    recipe = QuantizationModifier(config_groups=config_groups, ignore=["re:.*mlp.gate$"])
    oneshot(model=model, recipe=recipe, pipeline="datafree", processor=SimpleNamespace())
    model.save_pretrained(folder, save_compressed=True)
    (folder / "recipe.yaml").unlink(missing_ok=True)
    ModelCompressor.from_pretrained_model(model).decompress_model(model)
    values = {k: v for k, v in model.state_dict().items() if not k.endswith(("_scale", "_shape"))}
    config = json.loads((folder / "config.json").read_text())
    config |= {"quantization_config": None, "tie_word_embeddings": False}
    write(folder / "dequantized", values, config)


def save_fp8(folder, source, block):
    """transformers quantizes whole models only on a GPU, and only matrices of whole blocks."""
    settings = transformers.FineGrainedFP8Config(weight_block_size=block)
    quantize = Fp8Quantize(SimpleNamespace(quantization_config=settings)).convert
    tensors = tensors_of(source)
    tensors |= quantize({name: tensor for name, tensor in tensors.items() if _IN_FP8.search(name)})
    config = json.loads((source / "config.json").read_text())
    write(folder, tensors, config | {"quantization_config": settings.to_dict()})


def dequantize_fp8(folder):
    config = json.loads((folder / "config.json").read_text())
    settings = transformers.FineGrainedFP8Config(**config.pop("quantization_config"))
    settings.dequantize = True
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=settings, dtype=torch.float32
    )
    write(folder / "dequantized", model.state_dict(), config)
    return model


if __name__ == "__main__":
    sources, target = HERE / "checkpoints", HERE / "quantized"
    shutil.rmtree(target, ignore_errors=True)
    target.mkdir()
    save_fp8(target / "fp8", sources / "deepseek_v3", (6, 2))
    dequantize_fp8(target / "fp8")
    for name, (source, dtype, groups) in COMPRESSED.items():
        save_compressed(target / name, sources / source, dtype, groups)
