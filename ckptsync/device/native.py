"""What kernels on the host need and numba lacks: raw memory and bit counts. Whoever calls keeps the memory alive."""

import threading
from typing import Any

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic

# For functions that only kernels call. Each is compiled anew for every literal it is given, hence the `i64(0)`s.
helper = njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True, _nrt=False)

MOST_KEPT = 512 << 20
_local = threading.local()


def scratch(size: int) -> np.ndarray:
    """Returns this thread's working memory, valid until its next call. It is reused, since page faults are costly."""
    memory: np.ndarray = getattr(_local, "memory", np.empty(0, np.uint8))
    if len(memory) < size:
        memory = np.empty(size + size // 4 + 64, np.uint8)  # only what is touched gets mapped
        memory = memory[-memory.ctypes.data % 64 :]
        if size <= MOST_KEPT:
            _local.memory = memory
    return memory


def table(rows: Any, dtype: Any) -> np.ndarray:
    """Returns `rows` as a contiguous, aligned, writable array, so that a kernel is compiled for just one type."""
    return np.require(rows, dtype, ["C", "A", "W"])


@intrinsic
def pointer(_: Any, address: Any, kind: Any) -> Any:
    """Turns an address into a pointer that indexes like an array of `kind`, without bounds."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(signature.return_type))

    return types.CPointer(kind.instance_type)(types.int64, kind), emit


@intrinsic
def copy_bytes(_: Any, source: Any, target: Any, size: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        source, target = (builder.inttoptr(address, cgutils.voidptr_t) for address in args[:2])
        cgutils.raw_memmove(builder, target, source, args[2], 1)

    return types.void(types.int64, types.int64, types.int64), emit


def emit_prefetch(builder: Any, address: Any, level: int) -> None:
    """For intrinsics: asks for data to be brought to that level of the cache."""
    kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *[cgutils.int32_t] * 3])
    function = builder.module.declare_intrinsic("llvm.prefetch", [cgutils.voidptr_t], kind)
    data_to_read = [cgutils.int32_t(flag) for flag in (0, 4 - level, 1)]
    builder.call(function, [builder.inttoptr(address, cgutils.voidptr_t), *data_to_read])


@intrinsic
def prefetch(_: Any, address: Any) -> Any:
    """Fetches an address into the second level of the cache. Any address will do, mapped or not."""
    return types.void(types.int64), lambda context, builder, signature, args: emit_prefetch(builder, args[0], 2)


@intrinsic
def prefetch_near(_: Any, address: Any) -> Any:
    """Fetches an address into the first level of the cache."""
    return types.void(types.int64), lambda context, builder, signature, args: emit_prefetch(builder, args[0], 1)


@intrinsic
def bit_length(_: Any, word: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.sub(args[0].type(64), builder.ctlz(args[0], cgutils.false_bit))

    return types.int64(types.int64), emit


@intrinsic
def bit_count(_: Any, word: Any) -> Any:
    return types.int64(types.int64), lambda context, builder, signature, args: builder.ctpop(args[0])


def vector_at(builder: Any, address: Any, bits: int, lanes: int) -> Any:
    """For intrinsics: a pointer to a vector of integers, which LLVM splits to fit the CPU."""
    return builder.inttoptr(address, ir.VectorType(ir.IntType(bits), lanes).as_pointer())
