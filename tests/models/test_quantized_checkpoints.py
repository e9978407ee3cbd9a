"""Checkpoints that are stored quantized. tests/models/make_quantized.py made the files."""

import functools
import json
import re
import shutil

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh
from safetensors.numpy import save_file

import moe_jax as mj
from moe_jax.checkpoints import conversion, host_packing
from moe_jax.checkpoints.checkpoint import Checkpoint
from moe_jax.checkpoints.loading import LoadPlan, abstract_model
from moe_jax.checkpoints.schemes import read_schemes
from moe_jax.checkpoints.sources import StoredTensors
from moe_jax.models import memory
from moe_jax.models.fields import read_fields
from moe_jax.native import host_memory, library
from tests.models.helpers import CHECKPOINTS, forward, relative_error
from tests.parallel.test_disaggregation import assert_logits_equal, engine_of

QUANTIZED = CHECKPOINTS.with_name("quantized")
EXPERT = "model.layers.1.mlp.experts.3.up_proj.weight"
FP8 = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128.0]}
TOKENS = np.arange(2, 14).reshape(2, 6)


@functools.cache
def loaded(name, **options):
    return mj.load(QUANTIZED / name, **options)


def is_quantized(node):
    return isinstance(node, mj.QArray)


@jax.jit
def dequantized(model):
    def values(w):
        return mj.dequantize(w, model.dtype) if is_quantized(w) else w

    return jax.tree.map(values, model, is_leaf=is_quantized)


def assert_same_leaves(actual, wanted):
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(wanted), strict=True):
        np.testing.assert_array_equal(a, b, strict=True)


def format_of(variable):
    w = variable.get_value()
    return (w.kind, w.group_size) if is_quantized(w) else None


def compressed(**weights):
    group = {"targets": ["Linear"], "weights": weights}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}


def write(folder, tensors, config):
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))


def altered(name, folder, tensors=(), **changes):
    """A copy with changes to its quantization_config and its tensors. None removes a tensor."""
    files = Checkpoint(QUANTIZED / name)
    stored = {
        key: files.read(key, entry.shape)
        for key, entry in files._entries.items()
        if not key.endswith("_shape")
    }
    config = json.loads((QUANTIZED / name / "config.json").read_text())
    config["quantization_config"] |= changes
    write(folder, {k: v for k, v in (stored | dict(tensors)).items() if v is not None}, config)
    return folder


def source_of(folder, quantization, **tensors):
    write(folder, tensors, {"quantization_config": quantization})
    return StoredTensors(Checkpoint(folder), read_schemes(read_fields(folder / "config.json")))


@pytest.fixture
def no_reading(monkeypatch):
    for method in ("values", "codes"):
        monkeypatch.setattr(StoredTensors, method, lambda *_: pytest.fail("a weight was read"))


@pytest.mark.parametrize("name", ["mixed", "fp8", "int4_experts", "granite"])
def test_every_weight_is_what_its_maker_dequantizes(name):
    assert_same_leaves(dequantized(loaded(name)), loaded(f"{name}/dequantized"))
    chex.assert_trees_all_equal_shapes_and_dtypes(LoadPlan(QUANTIZED / name).model, loaded(name))


@pytest.mark.parametrize(
    ("name", "options", "experts", "q_kv", "out"),
    [
        ("mixed", {}, ("int8", 128), ("fp8", 16), ("int4", 6)),
        ("mixed", {"quantize": "int8"}, ("int8", 128), ("int8", 32), ("int4", 6)),
        ("mixed", {"quantize": "int4"}, ("int4", 32), ("int8", 32), ("int4", 6)),
        ("mixed", {"quantize": "int4", "group_size": 8}, ("int4", 8), ("int8", 8), ("int8", 8)),
        ("fp8", {}, ("fp8", 2), None, ("fp8", 2)),  # Only one of q_kv's two parts is quantized.
        ("int4_experts", {}, ("int4", 6), None, None),
        ("int4_experts", {"quantize": "int8"}, ("int4", 6), ("int8", 32), ("int8", 32)),
    ],
)
def test_what_is_kept_and_what_is_requantized(name, options, experts, q_kv, out):
    block = abstract_model(QUANTIZED / name, **options).blocks[1]
    variables = (block.ffn.up, block.attention.q_kv.kernel, block.attention.out.kernel)
    assert list(map(format_of, variables)) == [experts, q_kv, out]


@pytest.mark.parametrize(
    ("name", "options"),
    [("fp8", {"quantize": "int4"}), ("mixed", {"quantize": "int8", "group_size": 5})],
)
def test_requantizing_is_quantizing_the_makers_values(name, options):
    assert_same_leaves(loaded(name, **options), loaded(f"{name}/dequantized", **options))


def test_stored_codes_and_scales_are_kept():
    files = Checkpoint(QUANTIZED / "mixed")
    codes, scales = files.read(EXPERT, (12, 24)), files.read(f"{EXPERT}_scale", (12, 1))
    assert codes.min() == -128
    up = loaded("mixed", quantize="int8").blocks[1].ffn.up.get_value()
    actual = jax.jit(lambda w: (w.codes[3].T, w.scales[3].T))(up)
    assert_same_leaves(actual, (codes, scales))


@pytest.mark.lengthy
@pytest.mark.skipif(bool(library.unavailable()), reason="needs the native library")
def test_the_host_packs_as_a_device_does(monkeypatch):
    """In pieces of 16 rows, which end inside panels where parts are joined."""
    monkeypatch.setattr(host_packing, "_PIECE_VALUES", 1)
    reading = LoadPlan(QUANTIZED / "mixed", quantize="int4")
    elsewhere = conversion.Recipe(np.dtype("float32"), "int4", None, device_kind="another device")
    products = [weight for weight in reading if weight.role.is_product]
    host, device = (
        [conversion.on_one_device(weight, reading.source, recipe) for weight in products]
        for recipe in (reading.recipe, elsewhere)
    )
    assert {w.layout for w in host} == {"cpu"} and {w.layout for w in device} == {"plain"}
    assert_same_leaves(host, jax.jit(lambda ws: list(map(mj.pack, ws)))(device))


@pytest.mark.parametrize("shape", [(5, 3), (3, 1 << 20)])
def test_jax_adopts_host_memory(shape):
    array = host_memory.empty(shape, np.dtype(np.int8))
    assert jax.device_put(array, jax.devices("cpu")[0]).unsafe_buffer_pointer() == array.ctypes.data


def test_adopted_weights_can_be_donated():
    model = mj.load(QUANTIZED / "mixed")
    negated = jax.jit(lambda tree: jax.tree.map(jnp.negative, tree), donate_argnums=0)
    wanted = -np.array(model.embedding[...])
    np.testing.assert_array_equal(negated((model.embedding, model.head))[0][...], wanted)


@pytest.mark.lengthy
@pytest.mark.parametrize("name", ["fp8", "mixed"])
def test_a_mesh_computes_what_one_device_does(name):
    """Three devices leave a place for an expert empty, and cut matrices between their groups."""
    sharded = mj.load(QUANTIZED / name, mesh=Mesh(jax.devices()[:3], ("expert",)))
    assert relative_error(forward(sharded, TOKENS), forward(loaded(name), TOKENS)) < 1e-5


@pytest.mark.lengthy
def test_disaggregated_fp8_experts_get_unquantized_tokens():
    assert_logits_equal(engine_of(QUANTIZED / "fp8", 5), loaded("fp8"))


def test_a_partial_fp8_block_has_its_own_scale(tmp_path):
    ones, scales = np.ones((576, 128), jnp.float8_e4m3fn), np.arange(1, 6, dtype="f4")[:, None]
    source = source_of(tmp_path, FP8, w=ones, w_scale_inv=scales)
    values = source.values("w", ones.shape, None)
    assert (values[127] == 1).all() and (values[128] == 2).all() and (values[512:] == 5).all()
    np.testing.assert_array_equal(mj.dequantize(source.codes("w", ones.shape, None)), values)


def test_blocks_start_anew_in_each_of_stacked_experts(tmp_path):
    ones = np.ones((2, 130, 129), jnp.float8_e4m3fn)
    scales = (2.0 ** np.arange(8)).reshape(2, 2, 2).astype(jnp.float8_e8m0fnu)
    values = source_of(tmp_path, FP8, w=ones, w_scale_inv=scales).values
    assert values("w", ones.shape, range(129, 131))[:, 127:].tolist() == [[4, 8], [16, 32]]


@pytest.mark.parametrize(
    ("bits", "word", "codes"), [(4, 0xF80, [-8, 0, 7]), (8, 0xFF8000, [-128, 0, 127])]
)
def test_packed_codes_are_offset_rather_than_signed(bits, word, codes, tmp_path):
    tensors = {"w_packed": np.array([[word]], np.int32), "w_scale": np.ones((1, 1), np.float32)}
    source = source_of(tmp_path, compressed(num_bits=bits, strategy="channel"), **tensors)
    assert source.values("w", (1, 3), None).tolist() == [codes]
    wanted = mj.QArray.from_codes([codes], [[1]], f"int{bits}", axis=-1, group_size=128)
    chex.assert_trees_all_equal(source.codes("w", (1, 3), None), wanted)


def test_a_rows_scale_is_repeated_so_that_activations_have_groups(tmp_path):
    tensors = {"w": np.ones((1, 300), np.int8), "w_scale": np.array([[0.3]], np.float32)}
    source = source_of(tmp_path, compressed(strategy="channel"), **tensors)
    rows = source.codes("w", (1, 300), None)
    assert rows.group_size == 128
    np.testing.assert_array_equal(rows.stored_scales, np.full((1, 3), 0.3, np.float32))


def test_int4_codes_out_of_range_are_refused(tmp_path):
    tensors = {"w": np.array([[0, 8]], np.int8), "w_scale": np.ones(1, np.float32)}
    with pytest.raises(ValueError, match="tensor w is declared as int4, but has codes outside"):
        source_of(tmp_path, compressed(num_bits=4), **tensors).codes("w", (1, 2), None)


def groups_of(*sizes):
    groups = {str(n): {"weights": {"num_bits": 4, "group_size": n}} for n in sizes}
    return {"config_groups": groups}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (compressed(symmetric=False), "symmetric must be true (zero points are not supported)"),
        (compressed(actorder="group"), "g_idx is not supported"),
        (compressed(num_bits=3), "num_bits must be 4 or 8, got 3"),
        (compressed(num_bits=4, type="float"), "num_bits must be 8, got 4"),
        (compressed(strategy="tensor_group"), 'got "tensor_group"'),
        (compressed(strategy="block", block_structure="8x8"), "must be two positive integers"),
        ({"format": "marlin-24"}, 'got "marlin-24"'),
        ({"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config: format must be"),
        ({"transform_config": {"config_groups": {"R1": {}}}}, "transform_config must be empty"),
        ({"quant_method": "gptq"}, 'got "gptq"'),
        ({"quant_method": "bitsandbytes"}, 'got "bitsandbytes"'),
        ({"quant_method": "fp8", "fmt": "e5m2"}, 'fmt must be "e4m3"'),
        ({"quant_method": "moe-jax", "format_version": 2}, "format_version must be 1, got 2"),
        (FP8, "weight_packed in"),
        (groups_of(8), "has shape [12, 4], but config.json implies [12, 3]"),
        (groups_of(6, 7), "fits several of the block sizes"),
    ],
)
def test_an_unsupported_scheme_is_refused(changes, message, tmp_path, no_reading):
    with pytest.raises(ValueError, match=re.escape(message)):
        mj.load(altered("int4_experts", tmp_path, **changes))


@pytest.mark.parametrize(
    ("name", "suffix", "tensor", "message"),
    [
        ("fp8", "_scale_inv", None, "is missing"),
        ("fp8", "_scale_inv", np.ones((12, 2), "f4"), "but config.json implies [2, 12]"),
        ("fp8", "_scale_inv", np.ones((2, 12), "u1"), "has dtype U8, but scales must be"),
        ("fp8", "", np.ones((12, 24), "f4"), "has dtype F32 and also scales"),
        ("int4_experts", "_packed", np.ones((12, 6), "i4"), "but config.json implies [12, 3]"),
        ("int4_experts", "_g_idx", np.ones(24, "i4"), "means reordered groups"),
        ("mixed", "_zero_point", np.ones((12, 1), "i1"), "holds zero points"),
    ],
)
def test_a_bad_tensor_is_named(name, suffix, tensor, message, tmp_path, no_reading):
    with pytest.raises(ValueError, match=f"{EXPERT}{suffix} .*{re.escape(message)}"):
        mj.load(altered(name, tmp_path, {EXPERT + suffix: tensor}))


def test_zero_points_of_zero_are_harmless(tmp_path):
    zeros = {f"{EXPERT}_zero_point": np.zeros((12, 1), np.int8)}
    assert_same_leaves(mj.load(altered("mixed", tmp_path, zeros)), loaded("mixed"))


def test_the_memory_check_counts_what_is_stored_and_can_be_skipped(monkeypatch):
    model = loaded("int4_experts")
    needed = memory.weight_bytes(model) + memory.cache_bytes(model, model.config.max_length)
    needed += memory.working_bytes(model)
    monkeypatch.setattr(memory, "free_bytes", lambda _: needed)
    mj.load(QUANTIZED / "int4_experts")
    monkeypatch.setattr(memory, "free_bytes", lambda _: needed - 1)
    with pytest.raises(ValueError, match="int4_experts does not fit in memory"):
        mj.load(QUANTIZED / "int4_experts")
    mj.load(QUANTIZED / "int4_experts", check_memory=False)


def test_a_config_in_a_legacy_encoding_names_the_line(tmp_path):
    path = shutil.copytree(QUANTIZED / "fp8", tmp_path / "fp8") / "config.json"
    path.write_text(path.read_text().replace("{", '{\n"note": "é",', 1), encoding="cp1252")
    with pytest.raises(ValueError, match=r"config\.json, line 2, is not valid utf-8"):
        mj.load(path.parent)
