"""The multi-token-prediction layer, as it is loaded, initialized and saved."""

import re

import jax
import numpy as np
import pytest
from flax import nnx

import moe_jax as mj
from moe_jax.checkpoints.loading import abstract_model
from moe_jax.models import memory
from moe_jax.nn.adapter_sites import sites_of
from moe_jax.nn.basic import Adapter
from moe_jax.parallel import Placement
from moe_jax.text.encoder import TextEncoder
from tests.models.helpers import (
    CHECKPOINTS,
    SAVED_TYPES,
    add_tokenizer,
    copy_of,
    edit_tensors,
    expected,
    loaded,
    relative_error,
)
from tests.models.test_calibration import TEXTS, words
from tests.models.test_saving import (
    INT4,
    assert_same_weights,
    config_of,
    files_of,
    saved,
    tensors_of,
)

NAME, LAYER = "version_2_mtp", "model.layers.1"
FOLDER, TOKENS = CHECKPOINTS / NAME, expected(NAME)[0]
MTP_LOGITS = np.load(FOLDER / "expected.npz")["mtp_logits"]

mtp_logits = jax.jit(lambda model, tokens: model.mtp_logits(tokens))


def test_a_saved_folder_gives_transformers_logits_and_is_saved_the_same(tmp_path):
    model = loaded(NAME, mtp=True)
    assert relative_error(mtp_logits(model, TOKENS), MTP_LOGITS) < 1e-5
    assert tensors_of(saved(model, tmp_path)) == tensors_of(FOLDER)
    assert config_of(tmp_path)["num_nextn_predict_layers"] == 1


def test_without_mtp_the_layer_is_left_out(tmp_path):
    assert loaded(NAME).mtp is None
    others = {name: tensor for name, tensor in tensors_of(FOLDER).items() if LAYER not in name}
    assert tensors_of(saved(loaded(NAME), tmp_path)) == others
    assert config_of(tmp_path)["num_nextn_predict_layers"] == 0


def test_an_earlier_save_neither_loses_nor_gains_the_layer(tmp_path):
    model, folder = loaded(NAME, mtp=True), tmp_path / "with"
    before = files_of(saved(model, saved(model, folder)))
    with pytest.raises(ValueError, match=r"multi-token-prediction layer, .* would be lost"):
        mj.save(loaded(NAME), folder)
    assert files_of(folder) == before
    with pytest.raises(ValueError, match="its num_nextn_predict_layers is 0, not 1"):
        mj.save(model, saved(loaded(NAME), tmp_path / "without"))


def test_a_checkpoint_that_only_declares_the_layer_is_refused(tmp_path):
    folder = copy_of("minimax_m2", tmp_path, use_mtp=True, num_nextn_predict_layers=1)
    for opener in (mj.load, abstract_model):
        with pytest.raises(ValueError, match=r"no multi-token-prediction .*layers\.2\.eh_proj"):
            opener(folder, mtp=True)
    with pytest.raises(ValueError, match="mtp must be"):
        mj.load(folder, mtp="no")


def test_only_copies_and_further_predictors_go_unused(tmp_path):
    folder, ones = copy_of(NAME, tmp_path, num_nextn_predict_layers=2), np.ones(3, np.float32)
    spare = (f"{LAYER}.embed_tokens", f"{LAYER}.shared_head.head", "model.layers.2.enorm")
    edit_tensors(folder, lambda tensors: tensors.update({f"{n}.weight": ones for n in spare}))
    assert_same_weights(mj.load(folder, mtp=True), loaded(NAME, mtp=True))
    edit_tensors(folder, lambda tensors: tensors.update({f"{LAYER}.eh_proj.bias": ones}))
    with pytest.raises(ValueError, match=r"eh_proj\.bias is in .* has no use for it$"):
        mj.load(folder, mtp=True)


def test_after_fewer_layers_it_is_saved_as_the_next(tmp_path):
    config = copy_of("glm_moe_dsa", tmp_path, first_k_dense_replace=2)
    whole = saved(mj.init(config, mtp=True), tmp_path / "whole")
    short = mj.load(whole, mtp=True, num_layers=1)
    assert_same_weights(short.mtp, mj.load(whole, mtp=True).mtp)
    assert_same_weights(mj.load(saved(short, tmp_path / "short"), mtp=True), short)
    assert f"{LAYER}.self_attn.indexer.wk.weight" in tensors_of(tmp_path / "short")
    assert config_of(tmp_path / "short")["first_k_dense_replace"] == 1


@pytest.mark.parametrize("name", [*SAVED_TYPES, "version_2_nsa"])
def test_every_type_can_have_one_with_experts_and_the_first_layers_attention(name):
    config = loaded(name).config
    layer = config.first_layers(1).with_mtp().mtp
    assert (layer.attention, layer.ffn) == (config.layers[0].attention, config.moes[0])


def test_the_memory_check_counts_it(monkeypatch):
    model = loaded(NAME)
    needed = memory.weight_bytes(model) + memory.cache_bytes(model, 640)
    monkeypatch.setattr(memory, "working_bytes", lambda _: 0)
    monkeypatch.setattr(memory, "free_bytes", lambda _: needed)
    mj.load(FOLDER)
    with pytest.raises(ValueError, match="does not fit in memory"):
        mj.load(FOLDER, mtp=True)


def test_disaggregation_refuses_it():
    first, *others = jax.devices("cpu")
    with pytest.raises(ValueError, match="cannot run a multi-token-prediction layer"):
        mj.DisaggregatedEngine(FOLDER, [first], others, mtp=True)


@pytest.mark.parametrize("format", ["moe-jax", "peft"])
def test_adapters_fit_with_or_without_the_layer(format, tmp_path):
    models = [nnx.clone(loaded(NAME, mtp=mtp)) for mtp in (True, False)]
    for number, model in enumerate(models):
        for site in sites_of(model):
            shapes, rng = site.factor_shapes(2), np.random.default_rng(number)
            site.attach(Adapter(*(jax.device_put(rng.random(s, "f")) for s in shapes), 1.0))
        mj.save_adapters(model, tmp_path / str(number), format=format)
    with_layer, without = (nnx.clone(loaded(NAME, mtp=mtp)) for mtp in (True, False))
    for model in (with_layer, without):
        mj.load_adapters(model, tmp_path / "0")
    assert_same_weights(with_layer, models[0])
    assert_same_weights(without.blocks, models[0].blocks)
    mj.load_adapters(with_layer, tmp_path / "1")
    assert_same_weights(with_layer.blocks, models[1].blocks)
    assert_same_weights(with_layer.mtp, loaded(NAME, mtp=True).mtp)


@pytest.mark.slow
@pytest.mark.parametrize("axis", ["expert", "data"])
def test_on_a_mesh_with_a_placement(axis, tmp_path):
    mesh = jax.make_mesh((2,), (axis,), devices=jax.devices()[:2])
    placement = Placement.balanced(np.arange(8), 2, num_redundant=2)
    model = mj.load(FOLDER, mtp=True, mesh=mesh, placements=[placement])
    assert relative_error(mtp_logits(model, TOKENS), MTP_LOGITS) < 1e-5
    assert tensors_of(saved(model, tmp_path)) == tensors_of(FOLDER)


@pytest.mark.slow
def test_calibrated_it_errs_less_and_reloads_bit_for_bit(tmp_path):
    folder = add_tokenizer(copy_of(NAME, tmp_path))
    exact, plain = (mj.load(folder, mtp=True, **options) for options in ({}, INT4))
    model = mj.load(folder, mtp=True, **INT4, calibration=TEXTS)
    assert_same_weights(mj.load(saved(model, tmp_path / "saved"), mtp=True), model)
    kept = [name for name in tensors_of(tmp_path / "saved") if re.search("(eh|weights)_proj", name)]
    assert len(kept) == 3 and all(name.endswith(".weight") for name in kept)

    @jax.jit
    def experts_outputs(exact, others, tokens):
        x = exact.embed(tokens, None)
        x, _ = exact.blocks[0].feed_forward(exact.blocks[0].attend(x, None, None, None).out, None)
        x = exact.mtp.stream(exact.embed(tokens[:, 1:], None), exact.norm(x[:, :-1]))
        x = exact.mtp.block.ffn_norm(exact.mtp.block.attend(x, None, None, None).out)
        return [each.mtp.block.ffn(x) for each in (exact, *others)]

    tokens = np.array([TextEncoder(exact.config, "").start(words(200, 2), 512)])
    wanted, calibrated, rounded = experts_outputs(exact, (model, plain), tokens)
    assert relative_error(calibrated, wanted) < relative_error(rounded, wanted)
