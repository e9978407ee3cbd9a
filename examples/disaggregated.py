"""A whole model with attention on some devices and its experts on others, against one device.

By default it runs the "tiny" shape with random weights on eight CPU devices:

    python examples/disaggregated.py
    python examples/disaggregated.py ibm-granite/granite-3.1-1b-a400m-instruct --quantize int8
"""

import argparse

import jax

import moe_jax as mj

PROMPTS = [[5, 6, 7], [8], [9, 10], [11, 12, 13, 14], [15], [16, 17], [18, 19, 20]]


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", help="a Hugging Face id or folder")
    parser.add_argument("--attention", type=int, default=3, help="the other devices get experts")
    parser.add_argument("--quantize", choices=["int8", "int4"])
    args = parser.parse_args(arguments)
    name = args.model or "tiny"
    options = {"quantize": args.quantize, "random_weights": args.model is None}

    attention, ffn = jax.devices()[: args.attention], jax.devices()[args.attention :]
    engine = mj.DisaggregatedEngine(name, attention, ffn, micro_batches=2, **options)
    made = [completion.tokens for completion in engine.generate(PROMPTS, max_tokens=8)]
    for prompt, tokens in zip(PROMPTS, made, strict=True):
        print(prompt, "->", tokens)

    single = mj.Engine(mj.load(name, **options)).generate(PROMPTS, max_tokens=8)
    if made != [completion.tokens for completion in single]:
        raise SystemExit(f"one device gives other tokens: {[c.tokens for c in single]}")
    print(f"{len(attention)} attention and {len(ffn)} FFN devices give the tokens of one device")


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 8)  # No effect on GPUs or TPUs.
    main()
