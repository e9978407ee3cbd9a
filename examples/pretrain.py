"""Trains a small MLA + MoE language model on the bytes of a text file, over all devices.

FOLDER gets checkpoints/, the plot loss.png, and model/, which moe-jax and transformers open.
If the run is killed, the same command continues it from its last checkpoint.
"""

import argparse
import hashlib
import json
import math
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import tokenizers
from flax import nnx
from matplotlib.figure import Figure

import moe_jax as mj

CONFIG = {
    "model_type": "deepseek_v3",
    "dtype": "bfloat16",
    "vocab_size": 256,
    "hidden_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "q_lora_rank": None,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 16,
    "v_head_dim": 32,
    "first_k_dense_replace": 0,
    "intermediate_size": 256,
    "moe_intermediate_size": 64,
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
}
BALANCE_WEIGHT = 1e-4  # DeepSeek-V3's.
# The rate does not depend on --steps, so a finished run can be extended.
ADAM = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(optax.linear_schedule(0, 3e-3, 20)))
# Which device holds which expert is left out, so that a run can continue on another mesh.
TRAINED = nnx.Not(nnx.PathContains("exchange"))


def read_bytes(path: Path, length: int) -> np.ndarray:
    try:
        content = path.read_text(encoding="utf-8-sig").encode()
    except (OSError, UnicodeDecodeError) as error:
        sys.exit(f"cannot read {path} as UTF-8 text: {error}")
    if b"\0" in content:
        sys.exit(f"{path} has NUL bytes, as UTF-16 does; save it as UTF-8 text")
    if len(content) < length:
        sys.exit(f"{path} has {len(content)} bytes, too few for sequences of --length {length}")
    return np.frombuffer(content, np.uint8)


def new_model(mesh: jax.sharding.Mesh) -> nnx.Module:
    """With a tokenizer whose ids are a text's bytes."""
    vocabulary = {chr(byte) if byte < 128 else f"<0x{byte:02X}>": byte for byte in range(256)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    tokenizer.decoder = tokenizers.decoders.ByteFallback()
    files = {
        "config.json": json.dumps(CONFIG),
        "tokenizer.json": tokenizer.to_str(),
        "tokenizer_config.json": json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}),
    }
    with tempfile.TemporaryDirectory() as folder:
        for name, content in files.items():
            Path(folder, name).write_text(content, encoding="utf-8")
        return mj.init(folder, mesh=mesh, remat=True)


@nnx.jit(donate_argnums=(0, 1))
def train_step(model: nnx.Module, optimizer: nnx.Optimizer, tokens: jax.Array) -> jax.Array:
    def objective(model: nnx.Module) -> tuple[jax.Array, tuple]:
        loss, routings = model.loss(tokens, return_routing=True)
        return loss + BALANCE_WEIGHT * mj.nn.balance_loss(routings), (loss, routings)

    grads, (loss, routings) = nnx.grad(objective, has_aux=True)(model)
    optimizer.update(model, grads)
    model.update_bias(routings)
    return loss


def train(model: nnx.Module, text: np.ndarray, args: argparse.Namespace) -> list[float]:
    """Returns each step's loss, including those from before a restart."""
    optimizer = nnx.Optimizer(model, ADAM, wrt=nnx.Param)
    run = {"text": hashlib.sha256(text).hexdigest(), "batch": args.batch, "length": args.length}
    options = ocp.CheckpointManagerOptions(max_to_keep=2, cleanup_tmp_directories=True)
    losses = []
    with ocp.CheckpointManager(args.folder.resolve() / "checkpoints", options=options) as manager:
        if (last := manager.latest_step()) is not None:
            log = manager.restore(last, args=ocp.args.Composite(log=ocp.args.JsonRestore())).log
            if any(log[key] != run[key] for key in run):
                flags = f"--batch {log['batch']} --length {log['length']}"
                what = flags if log["text"] == run["text"] else "another text"
                sys.exit(f"{args.folder} holds a run with {what}; repeat that, or use a new folder")
            wanted = ocp.args.StandardRestore(nnx.state((model, optimizer), TRAINED))
            restored = manager.restore(last, args=ocp.args.Composite(state=wanted))
            nnx.update((model, optimizer), restored.state)
            losses = log["losses"]
            print(f"continuing after step {last} of {args.steps}", flush=True)
        for step in range(len(losses) + 1, args.steps + 1):
            # A batch depends on the step alone, so a restart repeats and skips nothing.
            rng = np.random.default_rng(step)
            starts = rng.integers(len(text) - args.length + 1, size=(args.batch, 1))
            tokens = text[starts + np.arange(args.length)].astype(np.int32)
            losses.append(float(train_step(model, optimizer, tokens)))
            if not math.isfinite(losses[-1]):
                sys.exit(f"the loss is {losses[-1]} at step {step}; the checkpoints are kept")
            if step % args.save_every == 0 or step == args.steps:
                state = ocp.args.StandardSave(nnx.state((model, optimizer), TRAINED))
                log = ocp.args.JsonSave(run | {"losses": losses.copy()})
                manager.save(step, args=ocp.args.Composite(state=state, log=log))
                print(f"step {step}: loss {losses[-1]:.4f}", flush=True)
    return losses


def plot(losses: list[float], path: Path) -> None:
    figure = Figure(figsize=(6, 3), layout="constrained")
    axes = figure.subplots()
    axes.plot(range(1, len(losses) + 1), losses)
    axes.set(xlabel="step", ylabel="training loss (nats per byte)", ylim=(0, None))
    figure.savefig(path)


def positive(value: str) -> int:
    if int(value) < 1:
        raise ValueError(value)
    return int(value)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, metavar="TEXT")
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("--steps", type=positive, default=500)
    parser.add_argument("--save-every", type=positive, default=50, metavar="STEPS")
    parser.add_argument("--batch", type=positive, default=16, help="sequences in a step")
    parser.add_argument("--length", type=positive, default=128, help="bytes in a sequence")
    parser.add_argument("--mesh", type=positive, nargs=2, metavar=("DATA", "EXPERT"))
    args = parser.parse_args()
    devices = jax.device_count()
    along_experts = math.gcd(devices, CONFIG["n_routed_experts"])
    shape = tuple(args.mesh or (devices // along_experts, along_experts))
    if math.prod(shape) > devices:
        parser.error(f"--mesh needs {math.prod(shape)} devices, but JAX has {devices}")
    if args.folder.is_file():
        parser.error(f"FOLDER must be a folder, but {args.folder} is a file")
    if args.length < 2:
        parser.error("--length must be at least 2: one byte to read, and one to predict")

    text = read_bytes(args.text, args.length)
    mesh = jax.make_mesh(shape, ("data", "expert"))
    with jax.set_mesh(mesh):
        model = new_model(mesh)
        losses = train(model, text, args)
    plot(losses, args.folder / "loss.png")
    mj.save(model, args.folder / "model")
    print(f"see {args.folder / 'loss.png'} and {args.folder / 'model'}")


if __name__ == "__main__":
    main()
