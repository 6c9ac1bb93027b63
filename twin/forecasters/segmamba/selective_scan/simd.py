"""A Numba value type that holds sixteen float32 lanes, with the arithmetic the scan needs.

LLVM does not reliably vectorise short loops over arrays that may alias, and never a call to `exp`.
An explicit vector always becomes SIMD: one AVX-512 register, two of AVX2 or four of NEON.

Numba's cache does not watch this file: after a change here, delete `__pycache__`.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

LANE_COUNT = 16
LOG2_E = math.log2(math.e)

type Lanes = Any  # Exists only inside compiled code.
type Lowering = tuple[Any, Callable[..., Any]]  # A signature and its code generator.

_FLOAT_VECTOR = ir.VectorType(ir.FloatType(), LANE_COUNT)
_INTEGER_VECTOR = ir.VectorType(ir.IntType(32), LANE_COUNT)


class _LanesType(types.Type):
    def __init__(self) -> None:
        super().__init__(name=f"float32x{LANE_COUNT}")


_lanes_type = _LanesType()


@register_model(_LanesType)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _FLOAT_VECTOR)


def _broadcast_arguments(context: Any, builder: Any, signature: Any, args: Any) -> list[Any]:
    """Return `args` as vectors, with each scalar broadcast to every lane."""

    def broadcast_scalar(scalar: Any) -> Any:
        first = builder.insert_element(_FLOAT_VECTOR(ir.Undefined), scalar, ir.IntType(32)(0))
        return builder.shuffle_vector(first, first, _INTEGER_VECTOR(None))

    return [
        value
        if value_type == _lanes_type
        else broadcast_scalar(context.cast(builder, value, value_type, types.float32))
        for value, value_type in zip(args, signature.args, strict=True)
    ]


def _get_vector_pointer(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    """Return a pointer to the vector that starts at `args[0][args[1]]`."""
    array_type, index_types = signature.args[:2]
    array = context.make_array(array_type)(context, builder, args[0])
    index = [
        context.cast(builder, value, value_type, types.intp)
        for value, value_type in zip(
            cgutils.unpack_tuple(builder, args[1]), index_types, strict=True
        )
    ]
    pointer = cgutils.get_item_pointer(context, builder, array_type, array, index)
    return builder.bitcast(pointer, _FLOAT_VECTOR.as_pointer())


def _define_operator(function: Callable[..., Any], instruction: str) -> None:
    @type_callable(function)
    def infer_result_type(context: Any) -> Callable[..., Any]:
        return lambda left, right: _lanes_type if _lanes_type in (left, right) else None

    @lower_builtin(function, _LanesType, _LanesType)
    @lower_builtin(function, _LanesType, types.Float)
    @lower_builtin(function, types.Float, _LanesType)
    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        # "contract" allows fused multiply-add but no reordering, which would break `compute_exp2`.
        operands = _broadcast_arguments(context, builder, signature, args)
        return getattr(builder, instruction)(*operands, flags=["contract"])


_define_operator(operator.add, "fadd")
_define_operator(operator.iadd, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")


@intrinsic
def fill_lanes(typing_context: Any, scalar: Any) -> Lowering:
    """Return a vector with `scalar` in every lane."""
    return _lanes_type(scalar), lambda *call: _broadcast_arguments(*call)[0]


@intrinsic
def load_lanes(typing_context: Any, array: Any, index: Any) -> Lowering:
    """Load a vector from the last axis of a contiguous float32 `array`, with no bounds check."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_get_vector_pointer(context, builder, signature, args), align=4)

    return _lanes_type(array, index), generate_code


@intrinsic
def store_lanes(typing_context: Any, array: Any, index: Any, value: Any) -> Lowering:
    """Store `value` at the address that `load_lanes` reads for `index`."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[2], _get_vector_pointer(context, builder, signature, args), align=4)

    return types.void(array, index, _lanes_type), generate_code


@intrinsic
def prefetch_lanes(typing_context: Any, array: Any, index: Any) -> Lowering:
    """Prefetch the address that `load_lanes` reads for `index`, which may be out of bounds."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        int32, pointer = ir.IntType(32), cgutils.voidptr_t
        function_type = ir.FunctionType(ir.VoidType(), [pointer, int32, int32, int32])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        address = builder.bitcast(_get_vector_pointer(context, builder, signature, args), pointer)
        # The flags request a data read into the L2 cache.
        builder.call(function, [address, int32(0), int32(2), int32(1)])

    return types.void(array, index), generate_code


@intrinsic
def sum_lanes(typing_context: Any, value: Any) -> Lowering:
    """Return the sum of the lanes of `value`."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        (sums,) = args
        for level in reversed(range(LANE_COUNT.bit_length() - 1)):
            partners = _INTEGER_VECTOR([lane ^ (1 << level) for lane in range(LANE_COUNT)])
            sums = builder.fadd(sums, builder.shuffle_vector(sums, sums, partners))
        return builder.extract_element(sums, ir.IntType(32)(0))

    return types.float32(_lanes_type), generate_code


@intrinsic
def _max_lanes(typing_context: Any, value: Any, lower_bound: Any) -> Lowering:
    """Return the lane-wise maximum, propagating any NaN in `value`."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        value, lower_bound = _broadcast_arguments(context, builder, signature, args)
        return builder.select(builder.fcmp_ordered("<", value, lower_bound), lower_bound, value)

    return _lanes_type(value, lower_bound), generate_code


@intrinsic
def _shift_into_exponent(typing_context: Any, value: Any) -> Lowering:
    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        bits = builder.shl(
            builder.bitcast(args[0], _INTEGER_VECTOR), _INTEGER_VECTOR([23] * LANE_COUNT)
        )
        return builder.bitcast(bits, _FLOAT_VECTOR)

    return _lanes_type(_lanes_type), generate_code


compile_inline = njit(forceinline=True)

# Adding this rounds to an integer, and leaves it in the low bits with float32's exponent bias.
_ROUNDING_CONSTANT = 1.5 * 2.0**23 + 127
# The series fits (2^x - 1) / x on [-1/2, 1/2], so that 2^0 is exactly 1.
_CHEBYSHEV_NODES = np.cos(np.pi * (np.arange(6) + 0.5) / 6) / 2
_EXP2_SERIES = (
    *np.polyfit(_CHEBYSHEV_NODES, (2**_CHEBYSHEV_NODES - 1) / _CHEBYSHEV_NODES, deg=4).tolist(),
    1.0,
)
_ATANH_SERIES = tuple(1 / (2 * k + 1) for k in reversed(range(7)))


@compile_inline
def _evaluate_polynomial(x: Lanes, coefficients: tuple[float, ...]) -> Lanes:
    value = fill_lanes(coefficients[0])
    for k in range(1, len(coefficients)):
        value = value * x + coefficients[k]
    return value


@compile_inline
def compute_exp2(x: Lanes) -> Lanes:
    """Return 2^x for x <= 0, within a few ULP. Results below float32's normal range are 0."""
    x = _max_lanes(x, -127.0)
    rounded = x + _ROUNDING_CONSTANT
    return _evaluate_polynomial(
        x - (rounded - _ROUNDING_CONSTANT), _EXP2_SERIES
    ) * _shift_into_exponent(rounded)


@compile_inline
def compute_softplus(x: Lanes) -> Lanes:
    """Return max(x, 0) + log(1 + e), where e = exp(-|x|) and log(1 + e) = 2 atanh(e / (2 + e))."""
    e = compute_exp2(_max_lanes(x, 0.0 - x) * -LOG2_E)
    ratio = e / (2.0 + e)
    return _max_lanes(x, 0.0) + 2.0 * ratio * _evaluate_polynomial(ratio * ratio, _ATANH_SERIES)


@compile_inline
def allocate_aligned_zeros(shape: tuple[int, ...]) -> np.ndarray:
    """Return zeros aligned to a cache line, so that no vector spans two lines."""
    size = 1
    for extent in shape:
        size *= extent
    buffer = np.zeros(size + LANE_COUNT, np.float32)
    start = -(np.intp(buffer.ctypes.data) // buffer.itemsize) % LANE_COUNT
    return buffer[start : start + size].reshape(shape)


@compile_inline
def accumulate_lanes(array: np.ndarray, index: tuple[int, ...], value: Lanes) -> None:
    """Add `value` to the vector at `index` of `array`."""
    store_lanes(array, index, load_lanes(array, index) + value)
