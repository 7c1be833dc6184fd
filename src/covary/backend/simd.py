"""Explicit SIMD vectors of float32 for Numba kernels.

Numba vectorises only the innermost loop, so it cannot hold a block of a matrix product in registers
while that loop runs over the summed index. These vectors are LLVM's portable ones, which it splits
into the registers of any CPU. No function checks its bounds. Import this module only where
resamples are computed, because Numba is slow to import. Numba's cache of a kernel does not notice
changes to this module.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_jitable, register_model

type Triple = tuple[Any, Any, Any]
"""Three vectors. Four triples of sums, one of operands and a factor fill the 16 AVX2 registers."""

# Numba's annotations count the typing context as an argument of the result.
_define_intrinsic: Callable[[Any], Callable[..., Any]] = intrinsic

VECTOR_WIDTH = 8
_VECTOR_IR = ir.VectorType(ir.FloatType(), VECTOR_WIDTH)
_INDEX_IR = ir.VectorType(ir.IntType(32), VECTOR_WIDTH)
_FLAGS = ("contract", "reassoc", "nsz")


class _VectorType(types.Type):
    pass


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _VECTOR_IR)  # type: ignore[no-untyped-call]


_VECTOR = _VectorType("float32 vector")


def _get_pointer(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    array = context.make_array(signature.args[0])(context, builder, arguments[0])
    vector_type = ir.VectorType(context.get_data_type(signature.args[0].dtype), VECTOR_WIDTH)
    return builder.bitcast(builder.gep(array.data, [arguments[1]]), vector_type.as_pointer())


def _load_entries(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    pointer = _get_pointer(context, builder, signature, arguments)
    return builder.load(pointer, align=signature.args[0].dtype.bitwidth // 8)


def _is_contiguous(array: Any, *dtypes: Any) -> bool:
    return isinstance(array, types.Array) and array.dtype in dtypes and array.layout == "C"


@_define_intrinsic
def load_vector(typing_context: Any, array: Any, index: Any) -> Any:
    """Return the vector that starts at the flat `index` of a C-contiguous `array`.

    `array` holds float32 values, or unsigned integers below 2**31, which are converted.
    """

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        values = _load_entries(context, builder, signature, arguments)
        if array.dtype == types.float32:
            return values
        is_narrow = array.dtype.bitwidth < _INDEX_IR.element.width
        return builder.sitofp(builder.zext(values, _INDEX_IR) if is_narrow else values, _VECTOR_IR)

    is_valid = _is_contiguous(array, types.float32, types.uint16, types.uint32)
    return (_VECTOR(array, types.intp), generate_code) if is_valid else None


@_define_intrinsic
def permute_entries(typing_context: Any, indices: Any, index: Any, vector: Any) -> Any:
    """Return the entries of `vector` at the uint8 `indices` that start at the flat `index`."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        # Without the conversion, LLVM would load each index separately.
        offsets = builder.zext(_load_entries(context, builder, signature, arguments), _INDEX_IR)
        result = _VECTOR_IR(None)
        # LLVM merges this loop into one instruction.
        for position in map(ir.IntType(32), range(VECTOR_WIDTH)):
            offset = builder.extract_element(offsets, position)
            entry = builder.extract_element(arguments[2], offset)
            result = builder.insert_element(result, entry, position)
        return result

    signature = _VECTOR(indices, types.intp, _VECTOR)
    return (signature, generate_code) if _is_contiguous(indices, types.uint8) else None


@_define_intrinsic
def store_vector(typing_context: Any, array: Any, index: Any, vector: Any) -> Any:
    """Write `vector` to the flat `index` of a C-contiguous `array`."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.store(arguments[2], _get_pointer(context, builder, signature, arguments), align=4)

    signature = types.void(array, types.intp, _VECTOR)
    return (signature, generate_code) if _is_contiguous(array, types.float32) else None


@_define_intrinsic
def broadcast_scalar(typing_context: Any, value: Any) -> Any:
    """Return the vector whose entries all equal `value`."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        first = builder.insert_element(_VECTOR_IR(None), arguments[0], ir.IntType(32)(0))
        return builder.shuffle_vector(first, first, _INDEX_IR(None))

    return _VECTOR(types.float32), generate_code


@_define_intrinsic
def multiply_add(typing_context: Any, first: Any, second: Any, addend: Any) -> Any:
    """Return `first * second + addend`."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        product = builder.fmul(*arguments[:2], flags=_FLAGS)
        return builder.fadd(product, arguments[2], flags=_FLAGS)

    return _VECTOR(_VECTOR, _VECTOR, _VECTOR), generate_code


@_define_intrinsic
def sum_entries(typing_context: Any, vector: Any) -> Any:
    """Return the sum of the entries of `vector`."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        function = cgutils.get_or_insert_function(  # type: ignore[no-untyped-call]
            builder.module,
            ir.FunctionType(ir.FloatType(), [ir.FloatType(), _VECTOR_IR]),
            f"llvm.vector.reduce.fadd.v{VECTOR_WIDTH}f32",
        )
        return builder.call(function, [ir.FloatType()(-0.0), arguments[0]], fastmath=_FLAGS)

    return types.float32(_VECTOR), generate_code


@register_jitable
def load_triple(array: Any, index: Any, stride: int) -> Triple:
    """Return the three vectors that start at `index`, `stride` entries apart."""
    return (
        load_vector(array, index),
        load_vector(array, index + stride),
        load_vector(array, index + 2 * stride),
    )


@register_jitable
def store_triple(array: Any, index: int, vectors: Triple) -> None:
    """Write three `vectors` consecutively, from `index` on."""
    store_vector(array, index, vectors[0])
    store_vector(array, index + VECTOR_WIDTH, vectors[1])
    store_vector(array, index + 2 * VECTOR_WIDTH, vectors[2])


@register_jitable
def accumulate_triple(sums: Triple, factor: Any, vectors: Triple) -> Triple:
    """Return `sums` plus the vector `factor` times each of `vectors`."""
    return (
        multiply_add(factor, vectors[0], sums[0]),
        multiply_add(factor, vectors[1], sums[1]),
        multiply_add(factor, vectors[2], sums[2]),
    )
