"""The file in which torch_npu saves an FFN worker's context: a 1,024-byte header, then buffers."""

import dataclasses
import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from moe_jax.ops import checks
from moe_jax.parallel.inbox import NO_EXPERT, Inbox, Schedule, checked_inbox, checked_schedule
from moe_jax.quant import QArray

MAX_EXPERTS = 8192
_UINT32_MAX = 2**32 - 1
_TOKEN_DTYPES = tuple(map(jnp.dtype, ("float16", "bfloat16", "int8")))  # By token_dtype.
_ROW_ALIGNMENT = 512

_BUFFER = np.dtype([("offset", "<u8"), ("size", "<u8")])  # Offset 0 means absent.
_FIELDS = {
    "A": ("<u4", 0),
    "M": ("<u4", 4),
    "BS": ("<u4", 8),
    "S": ("<u4", 12),
    "num_experts": ("<u4", 16),
    "stride": ("<u4", 20),
    "descriptors": (_BUFFER, 384),
    "tokens": (_BUFFER, 400),
    "polling_index": ("<u8", 416),
    "layer_ids": (_BUFFER, 512),
    "session_ids": (_BUFFER, 528),
    "micro_batch_ids": (_BUFFER, 544),
    "expert_ids": (_BUFFER, 560),
    "out_num": ("<u4", 576),
}
_HEADER = np.dtype(
    {
        "names": list(_FIELDS),
        "formats": [format for format, _ in _FIELDS.values()],
        "offsets": [offset for _, offset in _FIELDS.values()],
        "itemsize": 1024,
    }
)
_SCHEDULE_BUFFERS = ("layer_ids", "session_ids", "micro_batch_ids", "expert_ids")

Slots = tuple[int, ...]  # (A, M, BS, S)


@dataclasses.dataclass(frozen=True, eq=False)
class FfnContext:
    """The contents of a context file.

    >>> data = FfnContext(Inbox.empty(2, 1, 3, 9, 64, jnp.bfloat16), num_experts=4).to_bytes()
    >>> FfnContext.from_bytes(data, 64, token_dtype=1, need_schedule=1).inbox.tokens.shape
    (2, 1, 3, 9, 64)

    Attributes:
        inbox: its tokens are float16, bfloat16, or int8 with one scale for each row.
        num_experts: the header's count. It may be the model's rather than this worker's.
        schedule: what a scheduler has picked, if one has.
    """

    inbox: Inbox
    num_experts: int
    schedule: Schedule | None = None

    @classmethod
    def from_bytes(
        cls, data: bytes, hidden: int, *, token_dtype: int = 0, need_schedule: int = 0
    ) -> "FfnContext":
        """Reads a file. One that is truncated or inconsistent is a ValueError naming the field.

        Args:
            data: the whole file.
            hidden: H, which the file does not record.
            token_dtype: nor this: 0 for float16, 1 for bfloat16, 2 for int8.
            need_schedule: 1 ignores the file's schedule. 0 reads it; the descriptors may then be
                absent, which gives an inbox with no flag set.
        """
        hidden = checks.positive("hidden", hidden)
        checks.one_of("token_dtype", token_dtype, (0, 1, 2))
        checks.one_of("need_schedule", need_schedule, (0, 1))
        try:
            file = np.frombuffer(data, np.uint8)
        except (TypeError, ValueError, BufferError) as error:
            raise ValueError(f"context must be bytes, got {type(data).__name__}") from error
        if len(file) < _HEADER.itemsize:
            raise ValueError(f"context header needs {_HEADER.itemsize} bytes, got {len(file)}")

        # Python's integers cannot overflow, and these arrays are views of the file.
        values: Any = file[: _HEADER.itemsize].view(_HEADER).item()
        header = dict(zip(_FIELDS, values, strict=True))
        slots = tuple(header[name] for name in ("A", "M", "BS", "S"))
        _check_sizes(slots, header["num_experts"])
        in_range("polling_index", header["polling_index"], 0, header["M"] - 1)
        row = _row_dtype(_TOKEN_DTYPES[int(token_dtype)], hidden, header["stride"])
        names = ("tokens", "descriptors", *(() if need_schedule else _SCHEDULE_BUFFERS))
        buffers = _locate(file, {name: header[name] for name in names})
        rows = _whole(buffers, "tokens", row, slots)
        descriptors = None
        if need_schedule or "descriptors" in buffers:
            descriptors = _whole(buffers, "descriptors", _descriptor_dtype(slots), slots[:2])
            _all_below("descriptors' ready flags", descriptors["ready"], 2)
        schedule = None if need_schedule else _read_schedule(buffers, header["out_num"], slots)

        inbox = _inbox(rows, descriptors, header["polling_index"])
        # Copied, so that later changes to a mutable `data` do not show.
        inbox, schedule = jax.device_put(jax.tree.map(np.array, (inbox, schedule)))
        return cls(inbox, header["num_experts"], schedule)

    def to_bytes(self) -> bytes:
        """Writes a file that `from_bytes` reads back. Of a schedule, it holds `out_num` rows."""
        inbox = checked_inbox(self.inbox)
        slots = inbox.expert_ids.shape
        _check_sizes(slots, checks.positive("num_experts", self.num_experts))
        header = np.zeros((), _HEADER)
        header["A"], header["M"], header["BS"], header["S"] = slots
        header["num_experts"] = self.num_experts
        header["polling_index"] = int(inbox.polling_index) % slots[1]

        descriptors = np.zeros(slots[:2], _descriptor_dtype(slots))
        descriptors["ready"] = np.asarray(inbox.ready) != 0
        descriptors["layer_id"], descriptors["expert_ids"] = inbox.layer_ids, inbox.expert_ids
        buffers = {"descriptors": descriptors, "tokens": _rows(inbox.tokens)}
        header["stride"] = buffers["tokens"].itemsize
        if self.schedule is not None:
            schedule = checked_schedule(self.schedule, inbox)
            header["out_num"] = out_num = in_range("out_num", int(schedule.out_num), 0, slots[0])
            for name in _SCHEDULE_BUFFERS:
                buffers[name] = np.asarray(getattr(schedule, name), "<i4")[:out_num]
            _check_origins(buffers, slots)

        offset = _HEADER.itemsize
        for name, buffer in buffers.items():
            header[name] = (offset, buffer.nbytes)
            offset += buffer.nbytes
        return b"".join(part.ravel().view(np.uint8).data for part in (header, *buffers.values()))


def in_range(name: str, value: int, low: int, high: int) -> int:
    if not low <= value <= high:
        raise ValueError(f"{name} must lie in {low}..{high}, got {value}")
    return value


def _all_below(name: str, values: np.ndarray, limit: int) -> None:
    for extreme in (values.min(initial=0), values.max(initial=0)):
        in_range(name, int(extreme), 0, limit - 1)


def _check_sizes(slots: Slots, num_experts: int) -> None:
    in_range("A, the number of sessions,", slots[0], 1, 1024)
    in_range("M, the number of micro-batches,", slots[1], 1, 64)
    in_range("BS, the micro-batch size,", slots[2], 1, _UINT32_MAX)
    in_range("S, the number of slots,", slots[3], 1, 64)
    in_range("num_experts, the context's expert count,", num_experts, 1, MAX_EXPERTS)
    checks.indexable("A x M x BS x S", math.prod(slots))
    checks.indexable("a descriptor's 4 x (2 + BS x S) bytes", 4 * (2 + slots[2] * slots[3]))


def _check_origins(ids: dict[str, np.ndarray], slots: Slots) -> None:
    _all_below("session_ids", ids["session_ids"], slots[0])
    _all_below("micro_batch_ids", ids["micro_batch_ids"], slots[1])


def _descriptor_dtype(slots: Slots) -> np.dtype:
    return np.dtype([("ready", "<i4"), ("layer_id", "<i4"), ("expert_ids", "<i4", slots[2:])])


def _row_dtype(dtype: np.dtype, hidden: int, stride: int | None = None) -> np.dtype:
    """A row's bytes, by default with the least stride. Only the stride can show a wrong H."""
    is_int8 = dtype == np.int8
    used = hidden + 4 if is_int8 else hidden * 2
    aligned = -(-used // _ROW_ALIGNMENT) * _ROW_ALIGNMENT
    strides = [aligned] if is_int8 else sorted({used, aligned})
    stride = strides[0] if stride is None else stride
    if stride not in strides:
        raise ValueError(
            f"stride must be {' or '.join(map(str, strides))} for rows of H={hidden} and "
            f"token_dtype={_TOKEN_DTYPES.index(dtype)} ({dtype}), got {stride}"
        )
    checks.indexable("stride", stride)
    fields = [("values", dtype, (hidden,)), *([("scale", "<f4", (1,))] if is_int8 else [])]
    return np.dtype([*fields, ("padding", np.uint8, (stride - used,))])


def _locate(file: np.ndarray, places: dict[str, tuple[int, int]]) -> dict[str, np.ndarray]:
    """The bytes of each buffer that is present and not empty."""
    spans = sorted((at, at + size, name) for name, (at, size) in places.items() if at and size)
    for start, end, name in spans:
        if end > len(file):
            raise ValueError(f"{name} takes bytes {start}..{end}, but the file has {len(file)}")
    for before, after in itertools.pairwise([(0, _HEADER.itemsize, "the header"), *spans]):
        if after[0] < before[1]:
            raise ValueError(
                f"{after[2]}, from byte {after[0]}, overlaps {before[2]}, which ends at {before[1]}"
            )
    return {name: file[start:end] for start, end, name in spans}


def _whole(buffers: dict[str, np.ndarray], name: str, item: np.dtype, shape: Slots) -> np.ndarray:
    """A buffer that must fit exactly: nothing else would show that a size is too small."""
    if name not in buffers:
        raise ValueError(f"{name} is absent from the context")
    if len(buffers[name]) != (size := math.prod(shape) * item.itemsize):
        axes = ", ".join(("A", "M", "BS", "S")[: len(shape)])
        raise ValueError(
            f"{name} must hold {size} bytes, {item.itemsize} for each of [{axes}] = "
            f"{list(shape)}, but its size is {len(buffers[name])}"
        )
    return buffers[name].view(item).reshape(shape)


def _read_schedule(buffers: dict[str, np.ndarray], out_num: int, slots: Slots) -> Schedule:
    """A buffer of ids may have room for more than `out_num` rows. Layer ids are optional."""
    in_range("out_num", out_num, 0, slots[0])
    ids: dict[str, Any] = {name: np.zeros(slots[0], np.int32) for name in _SCHEDULE_BUFFERS}
    ids["expert_ids"] = np.full((slots[0], *slots[2:]), NO_EXPERT, np.int32)
    for name, rows in ids.items():
        if name not in buffers:
            if out_num and name != "layer_ids":
                raise ValueError(f"{name} is absent from the context, but out_num is {out_num}")
            continue
        size, row_size = len(buffers[name]), rows[0].nbytes
        if size % row_size or size < out_num * row_size:
            raise ValueError(
                f"{name} must hold at least out_num={out_num} whole rows of {row_size} bytes, "
                f"but its size is {size}"
            )
        rows[:out_num] = buffers[name].view("<i4").reshape(-1, *rows.shape[1:])[:out_num]
    _check_origins(ids, slots)
    ids["out_num"] = np.int32(out_num)
    return Schedule(**ids)


def _inbox(rows: np.ndarray, descriptors: np.ndarray | None, polling_index: int) -> Inbox:
    if descriptors is None:
        descriptors = np.zeros(rows.shape[:2], _descriptor_dtype(rows.shape))
        descriptors["expert_ids"] = NO_EXPERT
    tokens: Any = rows["values"]
    if tokens.dtype == np.int8:
        scales: Any = rows["scale"]
        tokens = QArray(tokens, scales, "int8", -1)
    ids: Any = (descriptors["layer_id"], descriptors["expert_ids"], np.int32(polling_index))
    return Inbox(tokens, descriptors["ready"] == 1, *ids)


def _rows(tokens: jax.Array | QArray) -> np.ndarray:
    values = tokens.codes if isinstance(tokens, QArray) else tokens
    if values.dtype not in _TOKEN_DTYPES:
        raise ValueError(f"a file's tokens must be float16, bfloat16 or int8, got {values.dtype}")
    rows = np.zeros(values.shape[:-1], _row_dtype(values.dtype, values.shape[-1]))
    rows["values"] = np.asarray(values)
    if isinstance(tokens, QArray):
        if tokens.scales.shape[-1] != 1:
            raise ValueError(f"a file holds one scale a row, got group_size={tokens.group_size}")
        rows["scale"] = np.asarray(tokens.scales)
    return rows
