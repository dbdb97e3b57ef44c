"""A processor's vector registers, and LLVM code that works on them."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, final

from llvmlite import ir
from numba.core import cgutils

from nnlm.compiler.bfloat16 import HALF, rounded, widened
from nnlm.compiler.target import Target, host

I32, I64 = ir.IntType(32), ir.IntType(64)


class Registers(NamedTuple):
    """A tile of a product is `tile_rows` by `tile_vectors` registers; the rest hold its operands."""

    bytes: int
    in_all: int
    tile_rows: int
    tile_vectors: int

    @staticmethod
    def of(target: Target) -> "Registers":
        if not target.triple.startswith("x86"):
            return Registers(16, 32, 8, 3)  # NEON
        if target.has("avx512f"):
            return Registers(64, 32, 8, 3)
        return Registers(32, 16, 6, 2) if target.has("fma") else Registers(16, 16, 4, 2)


REGISTERS = Registers.of(host())
VECTOR_BYTES = REGISTERS.bytes
LINE = 64  # bytes in a cache line


@final
class VectorCode:
    """Writes instructions on vectors of `real`. Addresses are integers, and numbers may be Python's."""

    def __init__(self, builder: Any, real: Any, registers: int = 1) -> None:
        """A vector fills so many `registers`."""
        self.builder, self.real = builder, real
        self.itemsize = 4 if real == ir.FloatType() else 8
        self.lanes = registers * VECTOR_BYTES // self.itemsize
        self.vector = ir.VectorType(real, self.lanes)
        self.zero = self.vector([0.0] * self.lanes)

    def at(self, address: Any, index: Any, step: Any) -> Any:
        index, step = (I64(each) if isinstance(each, int) else each for each in (index, step))
        return self.builder.add(address, self.builder.mul(index, step))

    def smaller(self, a: Any, b: Any) -> Any:
        return self.builder.select(self.builder.icmp_signed("<", a, b), a, b)

    def pieces(self, count: Any, size: int) -> Any:
        """How many of that size hold `count`."""
        return self.builder.udiv(self.builder.add(count, I64(size - 1)), I64(size))

    def is_set(self, flag: Any) -> Any:
        return self.builder.icmp_signed("!=", flag, I64(0))

    def variable(self, value: Any) -> Any:
        return cgutils.alloca_once_value(self.builder, value)

    @contextmanager
    def loop(self, count: Any) -> Iterator[Any]:
        """LLVM is kept from unrolling it, which would only spill registers and slow the compiler."""
        module = self.builder.module
        with cgutils.for_range(self.builder, count) as loop:
            yield loop.index
            last = self.builder.block
        hints = module.add_metadata([ir.MetaDataString(module, f"loop {len(module.metadata)}")])
        hints.operands = hints, module.add_metadata([ir.MetaDataString(module, "llvm.loop.unroll.disable")])
        last.terminator.set_metadata("llvm.loop", hints)

    def pointer(self, address: Any, kind: Any) -> Any:
        return self.builder.inttoptr(address, kind.as_pointer())

    def intrinsic(self, name: str, result: Any, *arguments: Any) -> Any:
        signature = ir.FunctionType(result, [each.type for each in arguments])
        function = cgutils.get_or_insert_function(self.builder.module, signature, name)
        return self.builder.call(function, arguments)

    def spread(self, value: Any) -> Any:
        kind = ir.VectorType(value.type, self.lanes)
        first = self.builder.insert_element(kind(ir.Undefined), value, I32(0))
        return self.shuffle(first, first, [0] * self.lanes)

    def shuffle(self, a: Any, b: Any, picks: Sequence[int]) -> Any:
        return self.builder.shuffle_vector(a, b, ir.VectorType(I32, len(picks))(list(picks)))

    def first_lanes(self, count: Any) -> Any:
        """A mask that is set in so many lanes."""
        numbers = ir.VectorType(I32, self.lanes)(list(range(self.lanes)))
        return self.builder.icmp_signed("<", numbers, self.spread(self.builder.trunc(count, I32)))

    def load_one(self, address: Any) -> Any:
        return self.builder.load(self.pointer(address, self.real))

    def store_one(self, value: Any, address: Any) -> None:
        self.builder.store(value, self.pointer(address, self.real))

    def _stored(self, narrow: bool) -> tuple[Any, int, str]:
        """A vector's type in memory, its alignment, and its name in LLVM's intrinsics."""
        if narrow:
            return ir.VectorType(HALF, self.lanes), 2, f"v{self.lanes}i16"
        return self.vector, self.itemsize, f"v{self.lanes}f{8 * self.itemsize}"

    def load(self, address: Any, mask: Any = None, narrow: bool = False) -> Any:
        """Lanes outside the mask are not read, and are zero. `narrow` memory holds bfloat16."""
        kind, alignment, name = self._stored(narrow)
        pointer = self.pointer(address, kind)
        if mask is None:
            value = self.builder.load(pointer, align=alignment)
        else:
            value = self.intrinsic(
                f"llvm.masked.load.{name}.p0", kind, pointer, I32(alignment), mask, kind(None)
            )
        return widened(self.builder, value) if narrow else value

    def store(self, value: Any, address: Any, mask: Any = None, narrow: bool = False) -> None:
        kind, alignment, name = self._stored(narrow)
        pointer, value = self.pointer(address, kind), rounded(self.builder, value) if narrow else value
        if mask is None:
            self.builder.store(value, pointer, align=alignment)
        else:
            self.intrinsic(
                f"llvm.masked.store.{name}.p0", ir.VoidType(), value, pointer, I32(alignment), mask
            )

    def copy(self, source: Any, target: Any, count: int) -> None:
        kind = ir.VectorType(self.real, count)
        value = self.builder.load(self.pointer(source, kind), align=self.itemsize)
        self.builder.store(value, self.pointer(target, kind), align=self.itemsize)

    def both_ways(self, condition: Any, likely: bool | None = None) -> Iterator[bool]:
        """Has a `for` loop's body written twice: for when the condition holds, and for when it does not."""
        with self.builder.if_else(condition, likely=likely) as branches:
            for holds, branch in zip((True, False), branches, strict=True):
                with branch:
                    yield holds

    def whole_or_masked(self, count: Any) -> Iterator[Any]:
        """The same for a whole vector, and for a mask of `count` lanes, which can be slow."""
        for whole in self.both_ways(self.builder.icmp_signed(">=", count, I64(self.lanes)), likely=True):
            yield None if whole else self.first_lanes(count)

    def each_vector(self, columns: Any) -> Iterator[tuple[Any, Any]]:
        """The same in a loop over the vectors of a row. Gives each one's offset in bytes, and its mask."""
        with self.loop(self.pieces(columns, self.lanes)) as v:
            for mask in self.whole_or_masked(self.at(columns, v, -self.lanes)):
                yield self.builder.mul(v, I64(self.lanes * self.itemsize)), mask

    def rows(self, x: Any, step: Any, first: Any, count: Any, most: int) -> list[Any]:
        """The addresses of `most` rows from `first` on. Those from `count` on repeat the last."""
        last = self.builder.sub(count, I64(1))
        return [self.at(x, self.smaller(self.at(first, j, 1), last), step) for j in range(most)]

    def constant(self, value: float) -> Any:
        return self.vector([float(value)] * self.lanes)

    def _function(self, name: str, *vectors: Any) -> Any:
        return self.intrinsic(f"llvm.{name}.v{self.lanes}f{8 * self.itemsize}", self.vector, *vectors)

    def fused(self, a: Any, b: Any, c: Any) -> Any:
        """a * b + c."""
        return self._function("fmuladd", a, b, c)

    def multiply_add(self, total: Any, a: Any, b: Any) -> None:
        """The variable `total` += a * b."""
        self.builder.store(self.fused(a, b, self.builder.load(total)), total)

    def sqrt(self, x: Any) -> Any:
        return self._function("sqrt", x)

    def inverse(self, x: Any) -> Any:
        """Fenced, or LLVM would turn each product with it into a slow division."""
        return self._function("arithmetic.fence", self.builder.fdiv(self.constant(1), x))

    def exp_of_negative(self, x: Any) -> Any:
        """As `scalar.exp` works it out, for x <= 0, but exactly zero where it underflows."""
        if self.itemsize == 8:
            return self._function("exp", x)
        builder, integers = self.builder, ir.VectorType(I32, self.lanes)
        # Not rounded by adding and subtracting a large number, which LLVM cancels where there is no FMA.
        power = self._function("floor", self.fused(x, self.constant(1 / math.log(2)), self.constant(0.5)))
        rest = x
        for part in (-0.693359375, 2.12194440e-4):  # of -ln 2
            rest = self.fused(power, self.constant(part), rest)
        series = self.constant(1 / math.factorial(7))
        for k in reversed(range(7)):
            series = self.fused(series, rest, self.constant(1 / math.factorial(k)))
        exponent = builder.fadd(power, self.constant(2**23 + 127))  # which lands in the low bits
        bits = builder.shl(builder.bitcast(exponent, integers), integers([23] * self.lanes))
        result = builder.fmul(series, builder.bitcast(bits, self.vector))
        return builder.select(builder.fcmp_ordered("<", x, self.constant(-87)), self.zero, result)

    def prefetch(self, address: Any, level: int = 2) -> None:
        """Into that level of cache. Any address will do."""
        pointer = self.pointer(address, ir.IntType(8))
        self.intrinsic("llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(4 - level), I32(1))

    def transposed(self, rows: Sequence[Any]) -> Sequence[Any]:
        """Of a square of vectors: its halves are interleaved once for each bit of a lane's number."""
        half = self.lanes // 2
        picks = [[first + j // 2 + j % 2 * self.lanes for j in range(self.lanes)] for first in (0, half)]
        for _ in range(half.bit_length()):
            rows = [self.shuffle(rows[i], rows[half + i], pick) for i in range(half) for pick in picks]
        return rows

    def sum(self, vector: Any) -> Any:
        """Of its lanes."""
        while half := vector.type.count // 2:
            low, high = (self.shuffle(vector, vector, range(first, first + half)) for first in (0, half))
            vector = self.builder.fadd(low, high)
        return self.builder.extract_element(vector, I32(0))

    def sums(self, vectors: Sequence[Any]) -> Any:
        """A vector of the sums of as many vectors as it has lanes."""
        evens, odds = range(0, 2 * self.lanes, 2), range(1, 2 * self.lanes, 2)
        while len(vectors) > 1:
            pairs = zip(vectors[::2], vectors[1::2], strict=True)
            vectors = [
                self.builder.fadd(self.shuffle(a, b, evens), self.shuffle(a, b, odds)) for a, b in pairs
            ]
        return vectors[0]
