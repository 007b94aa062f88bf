"""Running AArch64 kernels within an x86-64 Linux process, with Unicorn.

The emulator shares this process's memory at the same addresses. So all but the kernel runs at full
speed, and a stray access crashes as it would on the real processor.
"""

import ctypes
import faulthandler
import os
import struct
import threading
import traceback

import numpy as np
import unicorn
from llvmlite import binding
from unicorn import arm64_const as arm

from parajax._compiler._llvm import _machine_code
from parajax._compiler._llvm._tasks import PARALLEL_FOR

_PAGE, _ADDRESSES = 1 << 12, 1 << 47
_RETURN = _PAGE  # where nothing is ever mapped
_STACK_BYTES = 8 << 20
_INTEGERS = [getattr(arm, f"UC_ARM64_REG_X{i}") for i in range(8)]
_FLOATS = [getattr(arm, f"UC_ARM64_REG_D{i}") for i in range(8)]
_EntryPoint = ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_uint64] * 4)


class _Result(ctypes.Structure):
    """It comes back in both registers in which a function may leave its result."""

    _fields_ = (("integer", ctypes.c_uint64), ("real", ctypes.c_double))


_Native = ctypes.CFUNCTYPE(_Result, *[ctypes.c_uint64] * 8, *[ctypes.c_double] * 8)


def _call_native(cpu, address):
    """Both processors pass integers and floats in two series, so no signature is needed."""
    floats = struct.unpack("8d", struct.pack("8Q", *map(cpu.reg_read, _FLOATS)))
    result = _Native(address)(*map(cpu.reg_read, _INTEGERS), *floats)
    integer, real = struct.unpack("2Q", bytes(result))
    cpu.reg_write(_INTEGERS[0], integer)
    cpu.reg_write(_FLOATS[0], real)
    cpu.reg_write(arm.UC_ARM64_REG_PC, cpu.reg_read(arm.UC_ARM64_REG_LR))


def _native_functions(code):
    """The addresses of this process's functions that a library's code names."""
    files = [binding.ObjectFileRef.from_data(x) for x in _machine_code._files(code)]
    names = b"\0".join(
        x.data() for file in files for x in file.sections() if x.name() == b".strtab"
    )
    # A name that ends another one is not stored again.
    endings = {name[i:] for name in names.decode().split("\0") for i in range(len(name))}
    return set(map(binding.address_of_symbol, endings)) - {None}


class Library(_machine_code.Library):
    """AArch64 code gets entry points that run it in the emulator, on one thread at a time."""

    def __init__(self, source, processor, code=b""):
        super().__init__(source, processor, code)
        self._is_emulated, self._entry_points = processor.is_arm, {}
        self._turn = threading.Lock()  # an instruction is atomic only within its own emulator

    def address(self, function):
        start = super().address(function)
        return self._entry_point(start) if self._is_emulated else start

    def _entry_point(self, start):
        def enter(*args):
            try:
                with self._turn:
                    return _run(start, _native_functions(self.code), args, self._leave)
            except Exception:  # ctypes would go on with a result that is made up
                traceback.print_exc()
                faulthandler.disable()
                os.abort()

        function = self._entry_points.setdefault(start, _EntryPoint(enter))
        return ctypes.cast(function, ctypes.c_void_p).value

    def _leave(self, cpu, address, *_):
        """The runtime calls the task that `parallel_for` is given, so that is emulated too."""
        if address != binding.address_of_symbol(PARALLEL_FOR):
            return _call_native(cpu, address)
        cpu.reg_write(_INTEGERS[1], self._entry_point(cpu.reg_read(_INTEGERS[1])))
        self._turn.release()
        _call_native(cpu, address)
        return self._turn.acquire()


def _run(start, natives, args, leave):
    cpu = unicorn.Uc(unicorn.UC_ARCH_ARM64, unicorn.UC_MODE_ARM)
    cpu.ctl_set_cpu_model(arm.UC_CPU_ARM64_MAX)
    cpu.ctl_set_tlb_mode(unicorn.UC_TLB_VIRTUAL)
    cpu.mem_map_ptr(_PAGE, _ADDRESSES - _PAGE, unicorn.UC_PROT_ALL, _PAGE)
    for address in natives:
        cpu.hook_add(unicorn.UC_HOOK_CODE, leave, begin=address, end=address)
    stack = np.empty(_STACK_BYTES, np.uint8)
    cpu.reg_write(arm.UC_ARM64_REG_SP, (stack.ctypes.data + _STACK_BYTES) // 16 * 16)
    cpu.reg_write(arm.UC_ARM64_REG_LR, _RETURN)
    for register, value in zip(_INTEGERS, args, strict=False):
        cpu.reg_write(register, int(value))
    cpu.emu_start(start, _RETURN)
    return cpu.reg_read(arm.UC_ARM64_REG_W0)
