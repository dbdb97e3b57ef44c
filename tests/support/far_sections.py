"""Links and runs a function that reads a constant, while single free pages lie 8 GB apart.

Its code reaches the constant by a 32-bit offset, as all code for Apple silicon does.
"""

import ctypes
import mmap

import llvmlite.binding as llvm

from nnlm.compiler import library
from nnlm.compiler.target import host

SOURCE = """
@table = internal constant [4 x i64] [i64 11, i64 22, i64 33, i64 44]

define i64 @entry(i64 %index) {
  %place = getelementptr [4 x i64], ptr @table, i64 0, i64 %index
  %value = load i64, ptr %place
  ret i64 %value
}
"""
HOLES, APART = 64, 8 << 30

libc = ctypes.CDLL(None)
libc.mmap.restype = ctypes.c_size_t


def reserve(size):
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    return libc.mmap(None, ctypes.c_size_t(size), 0, flags, -1, ctypes.c_long(0))


machine = llvm.Target.from_triple(host().triple).create_target_machine(reloc="pic", codemodel="small")
code, function = machine.emit_object(llvm.parse_assembly(SOURCE)), library.Function("", "entry", ())
library._file_name = lambda function: function.name
library._linker()

start = reserve(HOLES * APART)
for hole in range(start + APART, start + HOLES * APART, APART):
    assert libc.munmap(ctypes.c_size_t(hole), ctypes.c_size_t(mmap.PAGESIZE)) == 0
for _ in range(1_000_000):  # fills the gaps above the holes, since Linux takes the highest that fits
    if reserve(mmap.PAGESIZE) < start + HOLES * APART:
        break

library._link(function, code)
print(ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(library.address(function))(2))
