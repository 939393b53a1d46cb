"""GGUF files: their checks, and their one repair."""

import math
import re
import struct
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO

import gguf
import numpy as np
from gguf import GGMLQuantizationType as GgmlType

from ckptsync.checkpoint.findings import EXPORT_AGAIN, Finding, error
from ckptsync.checkpoint.names import Patterns
from ckptsync.checkpoint.repos import Folder, Repo
from ckptsync.checkpoint.shards import FileTensor, missing, truncated, unreadable
from ckptsync.doctor import fused
from ckptsync.doctor.checkpoint import Subject
from ckptsync.doctor.quantization import Precision, PrecisionRule, Quantization
from ckptsync.doctor.values import RUN_BYTES, Progress
from ckptsync.errors import InputError, describe

HEADER_BYTES = (16 << 20, 128 << 20)  # tried in turn on the Hub, since only parsing tells a header's length

_FLOATS = ("F16", "BF16", "F32")
_FUSED = (
    ("attn_q", "attn_k", "attn_v"),
    ("attn_q_a", "attn_kv_a_mqa"),
    ("ffn_gate", "ffn_up"),
    ("ffn_gate_shexp", "ffn_up_shexp"),
    ("ffn_gate_exps", "ffn_up_exps"),
    ("ssm_beta", "ssm_alpha"),
)
_KIMI_DELTA = ("attn_q", "attn_k", "attn_v", "ssm_beta", "ssm_f_a")
_GATED_DELTA = ("attn_qkv", "attn_gate")


class _Reader(gguf.GGUFReader):
    """A reader that stops at the end of the file. The library's reads on, for ever if a count is damaged."""

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        self.data = np.asarray(self.data)  # type: ignore[assignment]  # slices of a memmap are several times slower
        if (stop := int(offset) + np.dtype(dtype).itemsize * int(count)) > len(self.data):
            raise EOFError(stop)
        return super()._get(offset, dtype, count, override_order)


@dataclass
class GgufModel:
    subject: Subject
    tensors: dict[str, FileTensor]
    faults: list[Finding]

    @property
    def quant(self) -> Quantization:
        types = {tensor.dtype for name, tensor in self.tensors.items() if name.startswith("blk.")}
        precisions = [Precision(name.lower(), "group", group=_block(name)[0]) for name in types if _block(name)[0] > 1]
        return Quantization("gguf", rules=[PrecisionRule(Patterns(), precision) for precision in precisions])


def _block(dtype: str) -> tuple[int, int]:
    """How many values one block of a GGML type holds, and in how many bytes."""
    return gguf.GGML_QUANT_SIZES[GgmlType[dtype]]


def read_model(subject: Subject) -> GgufModel:
    model, repo = GgufModel(subject, {}, []), subject.repo
    for file in subject.gguf:
        if (size := repo.size(file)) is None:
            model.faults.append(missing(subject.repo, file))
            continue
        try:
            model.tensors |= _read_header(repo, file, size)
        except EOFError as needed:
            model.faults.append(truncated(file, size, needed.args[0]))
        except (ValueError, KeyError, IndexError, OSError, RecursionError) as why:
            if len(subject.gguf) == 1:
                raise InputError(f"Cannot read {repo.locate(file)} as GGUF ({describe(why)}).") from why
            model.faults.append(unreadable(file, describe(why)))
    return model


def _read_header(repo: Repo, file: str, size: int) -> dict[str, FileTensor]:
    if isinstance(repo, Folder):
        return _tensors(_Reader(repo.path / file), file)
    with tempfile.NamedTemporaryFile() as copy:  # sparse: the header, and a hole for the weights
        copy.truncate(size)
        for length in HEADER_BYTES:
            copy.write(repo.read(file, copy.tell(), min(length, size)))
            copy.flush()
            try:
                if (reader := _Reader(copy.name)).data_offset <= length:
                    return _tensors(reader, file)
            except (ValueError, KeyError):
                if length >= size or length == HEADER_BYTES[-1]:
                    raise
    raise ValueError(f"its header is larger than {HEADER_BYTES[-1] >> 20} MiB")


def _tensors(reader: _Reader, file: str) -> dict[str, FileTensor]:
    if reader.byte_order != "I":
        raise ValueError("it is for machines of the other byte order")
    tensors = {}
    for each in reader.tensors:
        shape, start = tuple(each.shape.tolist()[::-1]), each.data_offset
        tensors[each.name] = FileTensor(each.name, each.tensor_type.name, shape, file, start, start + each.n_bytes)
    return tensors


def mixed_layers(model: GgufModel) -> Iterator[list[FileTensor]]:
    """The parts of each fused layer whose types vLLM's GGUF plugin cannot mix.

    Floats mix only with floats. Quantized types mix with each other, as they do in Q4_K_M, except in experts.
    """
    matches = (re.match(r"blk\.\d+\.", name) for name in model.tensors)
    for layer in sorted({match[0] for match in matches if match}):
        groups = list(_FUSED)
        if f"{layer}ssm_f_a.weight" in model.tensors:
            groups[0] = _KIMI_DELTA
        elif f"{layer}ssm_alpha.weight" in model.tensors:
            groups[0] = _GATED_DELTA
        for names in groups:
            weights = (f"{layer}{name}.weight" for name in names)
            parts = [model.tensors[weight] for weight in weights if weight in model.tensors]
            quantized = [part.dtype for part in parts if part.dtype not in _FLOATS]
            if 0 < len(quantized) < len(parts) or (names[0].endswith("_exps") and len(set(quantized)) > 1):
                yield parts


def check_model(model: GgufModel, deep: bool, progress: Progress) -> Iterator[Finding]:
    yield from model.faults
    for parts in mixed_layers(model):
        states = ", ".join(f"{part.name} is {part.dtype}" for part in parts)
        message = f"vLLM fuses these into one layer, but they differ in precision ({states}), so loading aborts."
        yield error(fused.CODE, [part.name for part in parts], message, fused.CURE)
    if not deep:
        return
    done, total = 0, sum(tensor.nbytes for tensor in model.tensors.values())
    for tensor in model.tensors.values():
        try:
            if not all(np.isfinite(values).all() for values in _values(model.subject.repo, tensor)):
                message = f"{tensor.name} holds NaN or infinite values or scales."
                yield error("weight-not-finite", tensor.name, message, f"The values are lost. {EXPORT_AGAIN}")
        except NotImplementedError:  # integers, or a type that the library cannot decode
            pass
        done += tensor.nbytes
        progress(done, total)


def _runs(repo: Repo, tensor: FileTensor, step: int) -> Iterator[bytes]:
    for start in range(tensor.start, tensor.stop, step):
        yield repo.read(tensor.file, start, min(start + step, tensor.stop))


def _values(repo: Repo, tensor: FileTensor) -> Iterator[np.ndarray]:
    size = _block(tensor.dtype)[1]
    for content in _runs(repo, tensor, RUN_BYTES // 4 // size * size):
        with np.errstate(all="ignore"):
            values = gguf.dequantize(np.frombuffer(content, "u1"), GgmlType[tensor.dtype])
        yield values


def widened(model: GgufModel) -> dict[str, str]:
    """The new type of each tensor that the repair changes. Float parts are left as they are."""
    types: dict[str, str] = {}
    for parts in mixed_layers(model):
        wide = max((part.dtype for part in parts if part.dtype in _FLOATS), key=_FLOATS.index, default="F16")
        types |= {part.name: wide for part in parts if part.dtype not in _FLOATS}
    return types


def widened_bytes(tensor: FileTensor, dtype: str) -> int:
    return math.prod(tensor.shape) * _block(dtype)[1]


def write_file(model: GgufModel, file: str, types: dict[str, str], output: BinaryIO) -> None:
    """Writes a copy of one file, with the tensors in `types` dequantized to those types.

    The header is copied and patched, since the library's writer cannot write back all that its reader reads.
    """
    repo = model.subject.repo
    reader = _Reader(model.subject.folder / file)
    header, alignment = bytearray(reader.data[: reader.data_offset].tobytes()), int(reader.alignment)
    base = int(reader.data_offset)
    output.seek(base)
    for each in reader.tensors:
        tensor = model.tensors[each.name]
        dtype = GgmlType[types.get(each.name, tensor.dtype)]
        # A tensor's entry ends with its type and its offset.
        end = int(each.field.offset) + sum(part.nbytes for part in each.field.parts)
        struct.pack_into("<IQ", header, end - 12, dtype, output.tell() - base)
        if each.name in types:
            output.writelines(values.tobytes() for values in _widened_values(repo, tensor, dtype))
        else:
            output.writelines(_runs(repo, tensor, RUN_BYTES))
        output.write(bytes(-output.tell() % alignment))
    output.seek(0)
    output.write(header)


def _widened_values(repo: Repo, tensor: FileTensor, dtype: GgmlType) -> Iterator[np.ndarray]:
    try:
        for values in _values(repo, tensor):
            if not (np.abs(values) <= (65504 if dtype == GgmlType.F16 else 3e38)).all():
                raise InputError(f"{tensor.name} has values that are not finite in {dtype.name}. {EXPORT_AGAIN}")
            yield gguf.quantize(values, dtype)
    except NotImplementedError:
        raise InputError(f"The gguf library cannot decode {tensor.name}, which is {tensor.dtype}.") from None
