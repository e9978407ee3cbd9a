"""Has PEFT make adapters for the small checkpoints, and records the logits that they give.

`python -m tests.models.make_peft NAME...` rewrites those folders of tests/data/peft. It needs the
`parity` extra; for granitemoe-0.18, with that release of PEFT.
"""

import shutil
import sys
from pathlib import Path

import numpy as np
import peft
import torch
import transformers

from tests.models.helpers import CHECKPOINTS, expected

EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
GRANITE = {"r": 2, "lora_alpha": 3, "target_modules": ["q_proj", "v_proj"]}
FOLDERS = {
    "deepseek_v3": {
        "r": 2,
        "lora_alpha": 3,
        "use_rslora": True,
        "target_modules": ["q_a_proj", "kv_a_proj_with_mqa", "o_proj", "shared_experts.up_proj"],
        "target_parameters": EXPERTS,
        "rank_pattern": {"kv_a_proj_with_mqa": 3, "experts.down_proj": 1},
        "alpha_pattern": {r"layers\.1\..*o_proj": 1, "gate_up_proj": 2},
    },
    # Its gate_up_proj is square, as the real one is.
    "granitemoe": GRANITE | {"target_parameters": EXPERTS[:1]},
    "granitemoe-0.18": GRANITE | {"target_parameters": EXPERTS[:1]},
}


def base_model(name):
    return transformers.AutoModelForCausalLM.from_pretrained(CHECKPOINTS / name)


def logits_of(model, name):
    with torch.no_grad():
        return model.eval()(torch.tensor(expected(name)[0])).logits.numpy()


def make(name, folder, **config):
    """Saves random adapters, and returns their logits."""
    torch.manual_seed(0)
    model = peft.get_peft_model(base_model(name), peft.LoraConfig(**config))
    for key, parameter in model.named_parameters():
        if "lora_B" in key:
            torch.nn.init.normal_(parameter, std=0.1)
    model.peft_config["default"].base_model_name_or_path = name  # Not this checkout's path.
    model.save_pretrained(folder, save_embedding_layers=False)
    return logits_of(model, name)


if __name__ == "__main__":
    for label in sys.argv[1:]:
        folder = Path(__file__).parents[1] / "data/peft" / label
        shutil.rmtree(folder, ignore_errors=True)
        logits = make(label.partition("-")[0], folder, **FOLDERS[label])
        np.save(folder / "logits.npy", logits)
        (folder / "README.md").unlink()
