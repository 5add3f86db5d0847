"""SIMD arithmetic for numba, which does not by itself vectorize loops as short as a table's row.

A SIMD value here is a fixed number of float32s. `load` and `store` move one from and to a flat
array, and do not check the index, so each kernel must keep within its arrays by itself.
"""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

from clickrank.models.compiled import cached_njit

FLOAT, INT16, INT32 = ir.FloatType(), ir.IntType(16), ir.IntType(32)
MAX_SIMD_SIZE = 128
FLAGS = ("contract",)


class Simd(types.Type):
    """Numba's type for a SIMD value of `count` float32s."""

    def __init__(self, count: int) -> None:
        self.count = count
        super().__init__(f"Simd({count})")


@register_model(Simd)
class _SimdModel(models.PrimitiveModel):
    def __init__(self, manager: Any, simd: Simd) -> None:
        super().__init__(manager, simd, ir.VectorType(FLOAT, simd.count))


def flat(tensor: torch.Tensor) -> np.ndarray:
    """The tensor's memory as a flat array. NumPy has no bf16, so that is viewed as int16."""
    tensor = tensor.detach().contiguous().view(-1)
    return (tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


def simd_size_for(width: int) -> int:
    """The longest SIMD value into which a table row of this width can be cut evenly."""
    return max(count for count in range(4, MAX_SIMD_SIZE + 1, 4) if width % count == 0)


def cache_lines_for(width: int) -> int:
    """How many cache lines to prefetch for a row."""
    return min(-(-width // 16) + (width % 16 > 0 and width > 8), 8)


def parallel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compiles a kernel whose `prange` runs on as many threads as torch has."""
    compiled = cached_njit(function, parallel=True, fastmath={"contract"})

    def call(*args: Any) -> Any:
        threads = torch.get_num_threads()
        numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
        result = compiled(*args)
        if torch.get_num_threads() != threads:  # the two share OpenMP's setting
            torch.set_num_threads(threads)
        return result

    return call


def _pointer(context: Any, builder: Any, kind: Any, array: Any, at: Any, count: int) -> Any:
    data = context.make_array(kind)(context, builder, array).data
    element = INT16 if kind.dtype.bitwidth == 16 else FLOAT
    return builder.bitcast(builder.gep(data, [at]), ir.VectorType(element, count).as_pointer())


def _splat(builder: Any, value: Any, count: int) -> Any:
    empty = ir.Constant(ir.VectorType(value.type, count), None)
    first = builder.insert_element(empty, value, INT32(0))
    return builder.shuffle_vector(first, empty, ir.Constant(ir.VectorType(INT32, count), None))


@intrinsic(prefer_literal=True)
def load(typing: Any, array: Any, at: Any, count: Any) -> Any:
    """Reads `count` values from an array of float32, or of bf16 held as int16."""
    size = count.literal_value

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        value = builder.load(_pointer(context, builder, array, args[0], args[1], size), align=2)
        if array.dtype.bitwidth == 16:
            bits = builder.zext(value, ir.VectorType(INT32, size))
            bits = builder.shl(bits, _splat(builder, INT32(16), size))
            value = builder.bitcast(bits, ir.VectorType(FLOAT, size))
        return value

    return Simd(size)(array, types.intp, count), generate


@intrinsic
def store(typing: Any, array: Any, at: Any, values: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        value, size = args[2], values.count
        if array.dtype.bitwidth == 16:  # to the nearest, and ties to even, as torch rounds

            def all_of(number: int) -> Any:
                return _splat(builder, INT32(number), size)

            bits = builder.bitcast(value, ir.VectorType(INT32, size))
            odd = builder.and_(builder.lshr(bits, all_of(16)), all_of(1))
            bits = builder.lshr(builder.add(bits, builder.add(odd, all_of(0x7FFF))), all_of(16))
            value = builder.trunc(bits, ir.VectorType(INT16, size))
        builder.store(value, _pointer(context, builder, array, args[0], args[1], size), align=2)

    return types.none(array, types.intp, values), generate


@intrinsic(prefer_literal=True)
def fill(typing: Any, value: Any, count: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _splat(builder, args[0], count.literal_value)

    return Simd(count.literal_value)(types.float32, count), generate


def _arithmetic(instruction: str) -> Any:
    def define(typing: Any, left: Any, right: Any) -> Any:
        """The right side may be one number."""
        is_simd = isinstance(right, Simd)

        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            second = args[1] if is_simd else _splat(builder, args[1], left.count)
            return getattr(builder, instruction)(args[0], second, flags=FLAGS)

        return left(left, right if is_simd else types.float32), generate

    define.__name__ = define.__qualname__ = instruction
    return intrinsic(define)


add, sub, mul, div = map(_arithmetic, ["fadd", "fsub", "fmul", "fdiv"])


def _call(builder: Any, name: str, result: Any, args: list[Any], **options: Any) -> Any:
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args, **options)


@intrinsic
def sqrt(typing: Any, values: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _call(builder, f"llvm.sqrt.v{values.count}f32", args[0].type, [args[0]])

    return values(values), generate


@intrinsic
def total(typing: Any, values: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        name = f"llvm.vector.reduce.fadd.v{values.count}f32"
        return _call(builder, name, FLOAT, [FLOAT(0), args[0]], fastmath=("reassoc",))

    return types.float32(values), generate


@intrinsic
def prefetch(typing: Any, array: Any, at: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        data = context.make_array(array)(context, builder, args[0]).data
        address = builder.bitcast(builder.gep(data, [args[1]]), cgutils.voidptr_t)
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), [address, INT32(0), INT32(3), INT32(1)])

    return types.none(array, types.intp), generate
