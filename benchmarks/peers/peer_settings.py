"""The peers' settings that can win. Those that are far behind drop out after a round."""

from typing import NamedTuple

from llama_peers import IK, LLAMA, Settings
from peer_models import V2_LITE

_MERGED = {"merge_qkv": 1, "merge_up_gate_exps": 1}


class Setting(NamedTuple):
    peer: str
    description: str
    model: Settings
    context: Settings

    @property
    def name(self) -> str:
        return f"{self.peer}, {self.description}"


def candidates(model: str, phase: str) -> list[Setting]:
    unified = {"kv_unified": phase == "long-decode"}
    mla = {"mla": 3} if model == V2_LITE else {}
    repacked = {"repack_tensors": 1, **mla}
    return [
        Setting(LLAMA, "flash attention", {}, {"flash_attn_type": 1, **unified}),
        Setting(LLAMA, "plain attention", {}, {"flash_attn_type": 0, **unified}),
        Setting(IK, "defaults", mla, {}),
        Setting(IK, "repacked", repacked, {}),
        Setting(IK, "repacked, merged", repacked | _MERGED, {}),
        Setting(IK, "repacked, plain attention", repacked, {"flash_attn": 0}),
    ]
