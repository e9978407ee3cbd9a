import dataclasses
import doctest
import struct
import tracemalloc
from pathlib import Path

import hypothesis
import jax
import numpy as np
import pytest
from hypothesis import strategies as st

from moe_jax.compat import FfnContext, ffn_context, ffn_worker_batching
from moe_jax.parallel import Batch, Schedule
from tests.parallel.test_batching import (
    BS,
    INT32_MAX,
    ORIGIN,
    A,
    E,
    H,
    M,
    S,
    assert_batch,
    bits,
    model,
    random_inbox,
)

OUTPUTS = ("y", "group_list", *ORIGIN, "dynamic_scale", "actual_token_num")
VECTORS = {
    name: dict(np.load(Path(__file__).parents[1] / "data" / f"ffn_batching_{name}.npz"))
    for name in ("float16", "int8")  # The first is scheduled and the second polled.
}
BUFFERS = {
    "descriptors": 384,
    "tokens": 400,
    "layer_ids": 512,
    "session_ids": 528,
    "micro_batch_ids": 544,
    "expert_ids": 560,
}
FIELDS = {
    **{name: ("<I", 4 * i) for i, name in enumerate(["A", "M", "BS", "S", "experts", "stride"])},
    **{f"{name}_at": ("<Q", offset) for name, offset in BUFFERS.items()},
    **{f"{name}_size": ("<Q", offset + 8) for name, offset in BUFFERS.items()},
    "polling_index": ("<Q", 416),
    "out_num": ("<I", 576),
}
# Places in the vectors' buffers.
CONTENTS = {"flag": ("<i", 1024 + 32), "session": ("<i", 4480), "micro_batch": ("<i", 4492)}


def mutated(name, **fields):
    data = bytearray(VECTORS[name]["context"])
    for field, value in fields.items():
        format, offset = (FIELDS | CONTENTS)[field]
        struct.pack_into(format, data, offset, value)
    return bytes(data)


def run(name, context=None, **overrides):
    names = ("expert_num", "max_out_shape", "token_dtype", "need_schedule")
    arguments = {key: VECTORS[name][key].tolist() for key in names} | overrides
    outputs = ffn_worker_batching(mutated(name) if context is None else context, **arguments)
    return dict(zip(OUTPUTS, jax.device_get(outputs), strict=True))


def assert_same_bits(actual, expected):
    def same(a, b):
        np.testing.assert_array_equal(bits(a), bits(b), strict=True)

    jax.tree.map(same, actual, expected)


@pytest.mark.parametrize("name", VECTORS)
def test_torch_npus_vectors(name):
    vectors, outputs = VECTORS[name], run(name)
    count = outputs.pop("actual_token_num")
    assert count == vectors["actual_token_num"]
    np.testing.assert_array_equal(outputs.pop("group_list"), vectors["group_list"])
    if name != "int8":
        assert outputs.pop("dynamic_scale") is None
    for key, actual in outputs.items():
        assert_same_bits(actual[:count], np.int32(vectors[key]) if key in ORIGIN else vectors[key])
        assert len(actual) == 18 and not bits(actual[count:]).any()


@pytest.mark.parametrize("name", VECTORS)
def test_the_vectors_are_written_back_with_the_same_buffers(name):
    vectors, data = VECTORS[name], mutated(name)
    options = {key: int(vectors[key]) for key in ("token_dtype", "need_schedule")}
    written = FfnContext.from_bytes(vectors["context"], 32, **options).to_bytes()

    def buffer(file, key):
        offset, size = struct.unpack_from("<QQ", file, BUFFERS[key])
        return file[offset : offset + size]

    assert written[:24] == data[:24]
    ids = ["descriptors"] if name == "int8" else ["session_ids", "micro_batch_ids", "expert_ids"]
    for key in ("tokens", *ids):
        assert buffer(written, key) == buffer(data, key) != b""
    assert_same_bits(run(name, written), run(name))


def scheduled(rng, out_num):
    def ids(limit, shape=A, unused=0):
        values = rng.integers(0, limit, shape, np.int32)
        values[out_num:] = unused
        return values

    experts = ids(E, (A, BS, S), INT32_MAX)
    return Schedule(ids(A), ids(M), ids(61), experts, np.int32(out_num))


@pytest.mark.parametrize("out_num", [None, 0, 2, A])
@pytest.mark.parametrize(("token_dtype", "dtype"), list(enumerate(["float16", "bfloat16", "int8"])))
def test_a_context_round_trips_bit_for_bit(token_dtype, dtype, out_num):
    rng = np.random.default_rng(0)
    saved = FfnContext(
        random_inbox(rng, dtype), E, None if out_num is None else scheduled(rng, out_num)
    )
    data = bytearray(saved.to_bytes())
    read = FfnContext.from_bytes(data, H, token_dtype=token_dtype, need_schedule=out_num is None)
    assert read.to_bytes() == data
    data[:] = bytes(len(data))
    assert_same_bits(vars(read), vars(saved))


@pytest.mark.parametrize("layer_num", [1, 2])
def test_asynchronous_polling_numbers_experts_by_layer(layer_num):
    ready = np.zeros((A, M), bool)
    ready[1:, 0] = True
    layer_ids = np.int32([[0] * M, [1] * M, [0] * M])
    inbox = random_inbox(np.random.default_rng(3), "bfloat16", ready=ready, layer_ids=layer_ids)
    options = {"token_dtype": 1, "need_schedule": 1, "layer_num": layer_num, "sync_flag": 1}
    outputs = ffn_worker_batching(FfnContext(inbox, E).to_bytes(), E, (A, BS, S, H), **options)
    sizes = np.bincount(*np.asarray(outputs[1]).T, minlength=E)
    batch = Batch(*jax.device_get(outputs), ready=True, group_sizes=sizes)
    taken = [row for row in model("async", inbox)[0] if row[2] < layer_num]
    assert set(batch.session_ids[: batch.actual_token_num]) == {row[0] for row in taken}
    assert_batch(batch, inbox.tokens, taken, layer_num)


def test_float_rows_may_be_padded_to_512_bytes():
    data = mutated("float16")
    rows = np.frombuffer(data, np.uint8, 54 * 64, 1024).reshape(54, 64)
    padded = np.pad(rows, ((0, 0), (0, 448)), constant_values=255).tobytes()
    moved = mutated("float16", stride=512, tokens_at=len(data), tokens_size=len(padded))
    assert_same_bits(run("float16", moved + padded), run("float16"))


def test_polling_ignores_the_schedule_and_unnamed_bytes():
    names = [f"{name}_{part}" for name in list(BUFFERS)[2:] for part in ("at", "size")]
    data = bytearray(mutated("int8", out_num=2**32 - 1, **dict.fromkeys(names, 2**64 - 1)))
    data[24:384] = b"\xff" * 360
    assert_same_bits(run("int8", data + b"more"), run("int8"))


@pytest.mark.parametrize(
    ("name", "fields", "message"),
    [
        ("int8", {"A": 0}, "A, the number of sessions, must lie in 1..1024"),
        ("int8", {"A": 1025}, "A, the number of sessions"),
        ("int8", {"M": 65}, "M, the number of micro-batches"),
        ("int8", {"BS": 0}, "BS, the micro-batch size"),
        ("int8", {"S": 65}, "S, the number of slots"),
        ("int8", {"experts": 8193}, "expert count"),
        ("int8", {"A": 1024, "M": 64, "BS": 2**32 - 1, "S": 64}, "A x M x BS x S must fit"),
        ("int8", {"A": 1, "M": 2, "BS": 2**29, "S": 1}, "descriptor's .*BS"),
        ("float16", {"A": 1024, "M": 64, "BS": 500, "S": 64}, "tokens must hold 134217728000"),
        ("float16", {"M": 2}, r"tokens must hold .* \[A, M, BS, S\] = \[3, 2, 2, 3\]"),
        ("int8", {"stride": 36}, "stride must be 512"),
        ("float16", {"stride": 62}, "stride must be 64 or 512"),
        ("int8", {"polling_index": 3}, "polling_index must lie in 0..2"),
        ("int8", {"polling_index": 2**32 + 1}, "polling_index must lie"),
        ("int8", {"polling_index": 0}, "not ready.*session 0"),
        ("int8", {"flag": 0}, "not ready"),
        ("int8", {"flag": 2}, "ready flags must lie in 0..1"),
        ("int8", {"descriptors_at": 0}, "descriptors is absent"),
        ("int8", {"descriptors_size": 284}, "descriptors must hold 288"),
        ("int8", {"descriptors_at": 1020}, "descriptors, from byte 1020, overlaps the header"),
        ("int8", {"tokens_at": 1308}, "tokens, from byte 1308, overlaps descriptors"),
        ("int8", {"tokens_at": 2**64 - 1024}, "tokens takes bytes"),
        ("int8", {"tokens_size": 2**64 - 1}, "tokens takes bytes"),
        ("float16", {"tokens_at": 0}, "tokens is absent"),
        ("float16", {"out_num": 4}, "out_num must lie in 0..3"),
        ("float16", {"expert_ids_at": 0}, "expert_ids is absent"),
        ("float16", {"expert_ids_size": 48}, "expert_ids must hold at least out_num=3"),
        ("float16", {"out_num": 1, "session_ids_size": 7}, "session_ids must hold"),
        ("float16", {"session": 3}, "session_ids must lie in 0..2, got 3"),
        ("float16", {"micro_batch": -1}, "micro_batch_ids must lie in 0..2, got -1"),
    ],
)
def test_a_bad_field_is_named_before_anything_large_is_allocated(name, fields, message):
    data = mutated(name, **fields)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=message):
            run(name, data)
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"context": "context.bin"}, "context must be bytes"),
        ({"context": b""}, "header needs 1024 bytes"),
        ({"context": mutated("int8")[:2000]}, "tokens takes bytes 1312..28960"),
        ({"expert_num": 8193}, "expert_num must lie in 1..8192"),
        ({"max_out_shape": [3, 2, 3]}, "max_out_shape must be"),
        ({"max_out_shape": [3, 2, 3, 0]}, r"max_out_shape\[3\]"),
        ({"max_out_shape": [3, 10**12, 3, 32]}, "max_out_shape must be the context's"),
        ({"max_out_shape": [3, 2, 3, 10**12]}, "stride must be .* H=1000000000000"),
        ({"token_dtype": 3}, "token_dtype must be"),
        ({"need_schedule": 2}, "need_schedule must be"),
        ({"need_schedule": 0}, "expert_ids is absent"),
        ({"layer_num": -1}, "layer_num"),
        ({"layer_num": 2, "sync_flag": 1}, "layer_num must divide expert_num=3"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        run("int8", **arguments)


def test_what_a_file_cannot_hold_is_not_written():
    rng = np.random.default_rng(1)
    inbox = random_inbox(rng, "float16")
    stray = dataclasses.replace(scheduled(rng, 1), session_ids=np.full(A, A))
    for context, message in [
        (FfnContext(random_inbox(rng, "float32"), E), "tokens must be float16"),
        (FfnContext(random_inbox(rng, "int8", 5), E), "group_size=5"),
        (FfnContext(inbox, 8193), "num_experts"),
        (FfnContext(inbox, E, scheduled(rng, A + 1)), "out_num"),
        (FfnContext(inbox, E, stray), "session_ids"),
    ]:
        with pytest.raises(ValueError, match=message):
            context.to_bytes()


@st.composite
def mutated_files(draw):
    name = draw(st.sampled_from(list(VECTORS)))
    data = bytearray(mutated(name))
    for field in draw(st.lists(st.sampled_from(list(FIELDS)), max_size=2)):
        format, offset = FIELDS[field]
        limit, (old,) = 256 ** struct.calcsize(format), struct.unpack_from(format, data, offset)
        edges = st.sampled_from([0, 1, 64, 1024, len(data), limit // 2, -old, -1])
        value = draw(st.integers(old - 8, old + 8) | edges | st.integers(0, limit))
        struct.pack_into(format, data, offset, value % limit)
    descriptors_and_ids = st.integers(1024, 1312) | st.integers(-100, -1)
    for offset in draw(st.lists(st.integers(0, 1023) | descriptors_and_ids, max_size=3)):
        data[offset] = draw(st.integers(0, 255))
    return name, bytes(data[: draw(st.none() | st.none() | st.integers(0, len(data)))])


@hypothesis.settings(max_examples=max(200, hypothesis.settings().max_examples))
@hypothesis.given(mutated_files())
def test_a_mutated_file_is_refused_by_name_or_gives_its_own_rows(file):
    name, data = file
    try:
        outputs = run(name, data)
    except ValueError as error:
        fields = ("A,", "A x", "M,", "BS", "S,", "num_experts", "stride", "header", "out_num")
        assert any(field in str(error) for field in (*fields, "polling_index", *BUFFERS))
        return
    count = outputs["actual_token_num"]
    assert outputs["group_list"][:, 1].sum() == count
    *slots, _, stride = struct.unpack_from("<6I", data)
    (start,) = struct.unpack_from("<Q", data, BUFFERS["tokens"])
    sources = np.ravel_multi_index([outputs[key][:count] for key in ORIGIN], slots)
    for row, source in zip(outputs["y"], sources, strict=False):
        assert data.startswith(row.tobytes(), start + source * stride)


def test_the_docstring_example():
    results = doctest.testmod(ffn_context)
    assert results.attempted and not results.failed
