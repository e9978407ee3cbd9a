import dataclasses
import functools
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh

import moe_jax as mj
from moe_jax.calibration import samples
from moe_jax.calibration.experts import ExpertInputs, round_expert
from moe_jax.calibration.gptq import int4_codes
from moe_jax.checkpoints import conversion
from moe_jax.checkpoints.loading import LoadPlan, model_config
from moe_jax.checkpoints.weights import Role
from moe_jax.cli import main
from moe_jax.quant import QArray, dequantize
from moe_jax.quant.layouts import Format
from moe_jax.quant.weight_quantizer import quantize_weights
from moe_jax.text.encoder import TextEncoder
from tests.models.helpers import (
    CHECKPOINTS,
    SAVED_TYPES,
    add_tokenizer,
    copy_of,
    edit_tensors,
    forward,
    relative_error,
)
from tests.models.test_saving import INT4, files_of, saved

FORMAT = Format("int4", -2, 32, "bfloat16")
HIDDEN, WIDTH, TOKENS = 64, 40, 600


def words(count, seed):
    return " ".join(np.random.default_rng(seed).choice(["tea", "eat", "a", "tee", "at"], count))


TEXTS = [words(200, 0), words(20, 1)]


def with_tokenizer(name, parent):
    return add_tokenizer(copy_of(name, parent))


def quantized_source(name, parent):
    return with_tokenizer(f"../quantized/{name}", parent / "copies")


@pytest.fixture(scope="module")
def granite(tmp_path_factory):
    return with_tokenizer("granitemoe", tmp_path_factory.mktemp("calibration"))


def correlated(rng, count, size):
    """Rows that lie near a few directions."""
    directions = np.random.default_rng(size).normal(size=(size // 8, size))
    rows = rng.normal(size=(count, len(directions))) @ directions
    return (rows + rng.normal(size=rows.shape)).astype(np.float32) / np.float32(4)


def plain_gptq(weights, scales, covariance):
    """Rounds the largest remaining input, and moves the others to their new optimum."""
    weights, codes, inverse = (
        np.float64(weights),
        np.zeros(weights.shape),
        np.linalg.inv(covariance),
    )
    for k in np.argsort(-np.diag(covariance)):
        codes[k] = np.clip(np.rint(weights[k] / scales[k]), -8, 7)
        column = inverse[:, k] / inverse[k, k]
        weights -= np.outer(column, weights[k] - codes[k] * scales[k])
        inverse -= np.outer(column, inverse[k])
    return codes


@pytest.mark.parametrize("size", [21, 300])
def test_the_blocked_solver_gives_plain_gptqs_codes(size):
    rng = np.random.default_rng(0)
    x, weights = correlated(rng, 2 * size, size), rng.normal(size=(size, 5)).astype(np.float32)
    scales = np.float32(rng.choice([-0.3, 0.25, 0.4], weights.shape))
    covariance = x.T @ x + np.eye(size, dtype=np.float32)
    wanted = plain_gptq(weights, scales, np.float64(covariance))
    assert (wanted != np.clip(np.rint(weights / scales), -8, 7)).any()
    np.testing.assert_array_equal(jax.jit(int4_codes)(weights, scales, covariance), wanted)


def expert_errors(draw, count):
    """On new rows, with and without calibration, of an expert that got `count` of the tokens."""
    rng = np.random.default_rng(0)
    shapes = [(HIDDEN, WIDTH), (HIDDEN, WIDTH), (WIDTH, HIDDEN)]
    floats = [np.float32(rng.normal(size=shape) / 8) for shape in shapes]
    chosen, ones = np.int32(np.arange(TOKENS) >= count)[:, None], np.ones((TOKENS, 1), np.float32)
    inputs = ExpertInputs.of(draw(rng, TOKENS, HIDDEN), chosen, ones, np.ones(TOKENS, bool))
    x = draw(rng, 4000, HIDDEN)

    def output(gate, up, down):
        return (x @ gate / (1 + np.exp(-x @ gate)) * (x @ up)) @ down

    def error(matrices):
        return relative_error(output(*map(np.asarray, map(dequantize, matrices))), output(*floats))

    format = dataclasses.replace(FORMAT, axis=-1)
    calibrated = round_expert(inputs, 0, *(matrix.T for matrix in floats), format=format)
    return error(calibrated), error([quantize_weights(matrix, FORMAT) for matrix in floats])


@pytest.mark.parametrize("count", [0, 1, 5, 40, 300])
def test_an_expert_gains_however_few_tokens_it_got(count):
    calibrated, plain = expert_errors(correlated, count)
    assert calibrated < 0.9 * plain


@pytest.mark.parametrize("count", [0, 1, 5, 40, 300])
def test_an_expert_loses_nothing_where_there_is_nothing_to_learn(count):
    calibrated, plain = expert_errors(lambda rng, *shape: np.float32(rng.normal(size=shape)), count)
    assert calibrated < 1.01 * plain


def test_a_pruned_expert_stays_zero():
    rows, ones = correlated(np.random.default_rng(0), TOKENS, HIDDEN), np.ones((TOKENS, 1), "f4")
    inputs = ExpertInputs.of(rows, np.zeros((TOKENS, 1), np.int32), ones, np.ones(TOKENS, bool))
    zeros, format = np.zeros((WIDTH, HIDDEN), np.float32), dataclasses.replace(FORMAT, axis=-1)
    for matrix in round_expert(inputs, 0, zeros, zeros, zeros.T, format=format):
        assert not matrix.codes.any() and not matrix.scales.any()


def check_that_only_the_experts_codes_change_and_for_the_better(folder):
    exact, plain = mj.load(folder), mj.load(folder, **INT4)
    model = mj.load(folder, **INT4, calibration=TEXTS)
    assert jax.tree.structure(model) == jax.tree.structure(plain)
    changed = {
        jax.tree_util.keystr(path).partition("ffn")[2]
        for (path, a), b in zip(
            jax.tree.leaves_with_path(model), jax.tree.leaves(plain), strict=True
        )
        if not np.array_equal(a, b)
    }
    assert changed and all("stored_codes" in name and "shared" not in name for name in changed)

    tokens = jnp.array([TextEncoder(model.config, "").start(words(200, 2), 512)])
    assert np.isfinite(forward(model, tokens)).all()
    # One layer's experts alone, since a tiny model's logits turn on which experts it picks.
    x, indices = exact.embed(tokens, None), None
    for block in exact.blocks[:-1]:
        x, indices, _ = block.attend(x, None, None, indices)
        x, _ = block.feed_forward(x, None)
    x = exact.blocks[-1].ffn_norm(exact.blocks[-1].attend(x, None, None, indices).out)
    wanted, *others = (jax.jit(lambda ffn: ffn(x))(m.blocks[-1].ffn) for m in (exact, model, plain))
    assert relative_error(others[0], wanted) < relative_error(others[1], wanted)


@pytest.mark.parametrize(
    "name",
    [
        name if name == "granitemoe" else pytest.param(name, marks=pytest.mark.slow)
        for name in SAVED_TYPES
        if name not in ("deepseek_v32", "glm4_moe_lite", "kimi_k25")  # Others have their layers.
    ],
)
def test_each_model_type_errs_less_on_other_text(name, tmp_path):
    check_that_only_the_experts_codes_change_and_for_the_better(with_tokenizer(name, tmp_path))


@pytest.mark.parametrize("name", ["fp8", pytest.param("granite", marks=pytest.mark.slow)])
def test_the_source_may_have_8_bits(name, tmp_path):
    check_that_only_the_experts_codes_change_and_for_the_better(quantized_source(name, tmp_path))


def test_the_command_saves_what_load_gives(granite, tmp_path, capsys):
    wanted = saved(mj.load(granite, **INT4, calibration=TEXTS, progress=True), tmp_path / "wanted")
    assert f"calibrating on {sum(map(len, TEXTS)) + 2} tokens: 100%" in capsys.readouterr().err
    flags = ["--group-size=8"]
    for index, text in enumerate(TEXTS):
        (file := tmp_path / f"{index}.txt").write_text(text, "utf-8-sig")
        flags.append(f"--calibration={file}")
    assert main(["quantize", str(granite), str(tmp_path / "copy"), *flags]) == 0
    assert files_of(tmp_path / "copy") == files_of(wanted)


def test_a_layer_is_let_go_once_it_has_been_handed_over(granite):
    earlier = []
    for weight, value in LoadPlan(granite, **INT4, calibration=TEXTS).values():
        assert not any(codes() is not None for codes in earlier)
        if weight.role is Role.EXPERTS:
            assert isinstance(value, QArray)
            earlier.append(weakref.ref(value.stored_codes))
    assert len(earlier) == 6


def test_texts_share_the_limit_and_never_a_segment(granite, monkeypatch):
    monkeypatch.setattr(samples, "MAX_TOKENS", 2000)
    encoder = TextEncoder(model_config(granite), "")
    taken = samples.sample(["a" * 10**7, " ", "bbb", "", "c" * 10**7], encoder)
    assert taken.tokens.shape == (4, 512) and taken.count == 2000
    texts = [encoder.tokenizer.decode(taken.tokens[taken.segments == n].tolist()) for n in range(5)]
    assert texts == ["a" * 511, "c" * 511, "a" * 512, "c" * 460, "bbb"]


@pytest.fixture
def no_weights(monkeypatch):
    monkeypatch.setattr(conversion, "on_one_device", lambda *_: pytest.fail("a weight was read"))


@pytest.mark.usefixtures("no_weights")
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantize": None}, 'needs quantize="int4", got None'),
        ({"quantize": "int8"}, "needs quantize=\"int4\", got 'int8'"),
        ({"calibration": TEXTS[0]}, "a list of texts, not one string"),
        ({"calibration": CHECKPOINTS}, "a list of texts, got .*Path"),
        ({"calibration": []}, "calibration is empty"),
        ({"calibration": ["a", [1, 2]]}, r"calibration\[1\] must be a string, got list"),
        ({"calibration": ["tea", " "]}, "has 4 tokens, but at least 512"),
        ({"random_weights": True}, "not random ones"),
    ],
)
def test_bad_options_are_refused(options, message, granite):
    with pytest.raises(ValueError, match=message):
        mj.load(granite, **{"quantize": "int4", "calibration": TEXTS} | options)


@pytest.mark.usefixtures("no_weights")
def test_models_that_cannot_be_calibrated_are_refused(granite, tmp_path):
    load = functools.partial(mj.load, quantize="int4", calibration=TEXTS)
    with pytest.raises(ValueError, match="needs the model's tokenizer"):
        load(CHECKPOINTS / "granitemoe")
    with pytest.raises(ValueError, match=r"experts.* is stored in int4 already"):
        load(quantized_source("int4_experts", tmp_path))
    with pytest.raises(ValueError, match="layers have none"):
        load(with_tokenizer("deepseek_v2", tmp_path), num_layers=1)
    with pytest.raises(ValueError, match="runs on one device"):
        load(granite, mesh=Mesh(jax.devices()[:1], ("expert",)))


@pytest.mark.usefixtures("no_weights")
@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        (None, [], "No such file"),
        (b" \n", [], "text.txt has no text"),
        ("tea\ncafé".encode("cp1252"), [], "text.txt, line 2: not UTF-8"),
        (b"tea", ["--quantize=int8"], 'needs quantize="int4"'),
    ],
)
def test_the_command_names_the_fault(content, flags, message, granite, tmp_path, capsys):
    file, folder = tmp_path / "text.txt", tmp_path / "copy"
    if content:
        file.write_bytes(content)
    assert main(["quantize", str(granite), str(folder), f"--calibration={file}", *flags]) == 1
    assert message in capsys.readouterr().err and not folder.exists()


def test_a_huge_file_is_not_read_to_its_end(granite, tmp_path, monkeypatch):
    monkeypatch.setattr(samples, "MAX_TOKENS", 512)
    (file := tmp_path / "text.txt").write_bytes(b"eat tea " * 2**20 + b"\xff")
    flags = ["--group-size=8", f"--calibration={file}"]
    assert main(["quantize", str(granite), str(tmp_path / "copy"), *flags]) == 0


def test_a_weight_that_is_not_finite_is_reported(tmp_path):
    def spoil(tensors):
        tensors["model.layers.1.self_attn.o_proj.weight"][0, 0] = np.nan

    edit_tensors(folder := with_tokenizer("granitemoe", tmp_path), spoil)
    with pytest.raises(ValueError, match="layer 1 gives NaN or Inf"):
        mj.load(folder, **INT4, calibration=TEXTS)
