"""The strips of `bfloat16_tiles`, multiplied on AMX."""

from itertools import product
from typing import Any

from llvmlite import ir

from nnlm.backend.cpu.kernels.bfloat16_tiles import ROW_BYTES, SIDE, TILE_BYTES
from nnlm.backend.cpu.kernels.vectors import I64, VectorCode

_I8 = ir.IntType(8)
_LEFT, _RIGHT = 4, 6  # tile registers; the first four hold the sums


def _instruction(code: VectorCode, name: str, *tiles: int, at: Any = None, step: Any = None) -> None:
    memory = [] if at is None else [code.pointer(at, _I8)] + ([] if step is None else [step])
    code.intrinsic(f"llvm.x86.{name}", ir.VoidType(), *map(_I8, tiles), *memory)


def begin(code: VectorCode, room: Any) -> None:
    """Give all eight tile registers their full size. `room` is 64 bytes to work in."""
    settings = [1, *[0] * 15, *[ROW_BYTES, 0] * 8, *[0] * 16, *[SIDE] * 8, *[0] * 8]
    kind = ir.VectorType(_I8, len(settings))
    code.builder.store(kind(settings), code.pointer(room, kind), align=1)
    _instruction(code, "ldtilecfg", at=room)


def end(code: VectorCode, _: Any) -> None:
    """So that the system need not save the tiles whenever it switches threads."""
    _instruction(code, "tilerelease")


def multiply_strips(code: VectorCode, a: Any, b: Any, tiles: Any, out: Any, out_step: Any, add: Any) -> None:
    """32 by 32 numbers of `out`, from two strips of `a` and two of `b`, each of so many `tiles`."""
    builder, quarters = code.builder, list(product(range(2), range(2)))
    places = [code.at(code.at(out, SIDE * i, out_step), j, ROW_BYTES) for i, j in quarters]
    with builder.if_else(code.is_set(add)) as (adding, setting):
        with adding:
            for sums, place in enumerate(places):
                _instruction(code, "tileloadd64", sums, at=place, step=out_step)
        with setting:
            for sums in range(len(places)):
                _instruction(code, "tilezero", sums)
    with code.loop(tiles) as tile:

        def load(register: int, strips: Any, strip: int, instruction: str = "tileloadd64") -> None:
            address = code.at(strips, code.at(tile, strip, tiles), TILE_BYTES)
            _instruction(code, instruction, register + strip, at=address, step=I64(ROW_BYTES))

        for sums, (i, j) in enumerate(quarters):
            if j == 0:
                load(_LEFT, a, i, "tileloaddt164")  # read once, so it should not push b out of the cache
            if i == 0:
                load(_RIGHT, b, j)
            _instruction(code, "tdpbf16ps", sums, _LEFT + i, _RIGHT + j)
    for sums, place in enumerate(places):
        _instruction(code, "tilestored64", sums, at=place, step=out_step)
