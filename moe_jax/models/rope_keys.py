"""Reads a config's rotary settings, of which transformers accepts several spellings."""

from typing import Any

from moe_jax.models.fields import Fields
from moe_jax.nn.rotary import Rotary, Yarn

_LENGTH = "original_max_position_embeddings"


def with_plain_rope(config: Fields, lone_mscale_counts: bool) -> Fields:
    """The same config in the older spelling, which every release of transformers reads."""
    values = dict(config.values)
    # The older section replaces the whole of the newer one, unless it is empty.
    section = config.section("rope_scaling" if values.get("rope_scaling") else "rope_parameters")
    for key, value in section.values.items():
        if isinstance(value, dict):
            raise section.refuse(key, "absent (all layers share one rope)")
    for key in ("rope_theta", "partial_rotary_factor"):
        values[key] = (section if key in section.values else config).number(key)
        # transformers would lose it without a word, and the model would be ruined.
        if config.section("rope_parameters").get(key, values[key]) != values[key]:
            raise config.refuse(
                "rope_scaling",
                f"absent, since it hides the {key} of rope_parameters (put its keys there)",
            )
    defaults = {"type": "default", "truncate": True, _LENGTH: values["max_position_embeddings"]}
    outer = {_LENGTH: values.pop(_LENGTH)} if _LENGTH in values else {}
    rope = Fields(defaults | section.values | outer, section.where)
    kind = rope.choice("rope_type" if "rope_type" in rope.values else "type", ("default", "yarn"))
    values["rope_scaling"] = _plain_yarn(rope, lone_mscale_counts) if kind == "yarn" else None
    values.pop("rope_parameters", None)
    return Fields(values, config.where)


def _plain_yarn(rope: Fields, lone_mscale_counts: bool) -> dict[str, Any]:
    rope.choice("truncate", (True,))
    scales: dict[str, Any] = {
        "factor": rope.number("factor"),
        "mscale": rope.number("mscale", 1.0, zero_ok=True),
        "mscale_all_dim": rope.number("mscale_all_dim", 0.0, zero_ok=True),
    }
    if rope.has("attention_factor"):
        scales["attention_factor"] = rope.number("attention_factor")
    elif not (rope.values.get("mscale") and rope.values.get("mscale_all_dim")):
        yarn = Yarn(**scales) if lone_mscale_counts else Yarn(scales["factor"])
        # Written only where it must be, since it would outlast an edit of the factor.
        if yarn == Yarn(scales["factor"]) and not scales["mscale_all_dim"]:
            scales["mscale"] = yarn.mscale
        else:
            scales["attention_factor"] = yarn.amplitude
    return scales | {
        "type": "yarn",
        _LENGTH: rope.size(_LENGTH),
        "beta_fast": rope.number("beta_fast", 32.0),
        "beta_slow": rope.number("beta_slow", 1.0),
    }


def yarn_of(settings: Fields) -> Yarn | None:
    if not (values := dict(settings.section("rope_scaling").values)):
        return None
    del values["type"]
    return Yarn(original_length=values.pop(_LENGTH), **values)


def rope_keywords(settings: Fields, width: int) -> dict[str, Any]:
    """Those that `MLA` and `Attention` share, for a rotation of `width` features."""
    theta, yarn = settings.number("rope_theta"), yarn_of(settings)
    interleaved = settings.flag("rope_interleave")
    first, last = Rotary(width, theta, interleaved, yarn).ramp()
    if first > last:  # transformers would stretch the fastest pairs and leave the slowest.
        raise ValueError(
            f"{settings.where}: beta_fast, beta_slow, rope_theta and {_LENGTH} give YaRN a ramp "
            f"that runs backwards, from pair {first} to pair {last}"
        )
    return {"rope_theta": theta, "rope_interleaved": interleaved, "yarn": yarn}
