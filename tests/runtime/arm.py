"""An aarch64 build of the kernels, run on this process's own memory by Unicorn, which is QEMU's CPU."""

import ctypes
import io
from pathlib import Path

import unicorn
from elftools.elf.elffile import ELFFile
from unicorn import arm64_const as arm

STUBS, END, STACK = 0x100000, 0x1F0000, 0x200000  # the library lies below, from 0
RETURN = bytes.fromhex("c0035fd6")


class Emulated:
    """Stands in for the library that ctypes would load."""

    def __init__(self, image, model):
        elf, self._model = ELFFile(io.BytesIO(image)), model
        symbols = elf.get_section_by_name(".dynsym")
        self._entries = {symbol.name: symbol["st_value"] for symbol in symbols.iter_symbols()}
        self._writes = [(segment["p_vaddr"], segment.data()) for segment in elf.iter_segments("PT_LOAD")]
        self._imports = {}
        for index, relocation in enumerate(elf.get_section_by_name(".rela.plt").iter_relocations()):
            stub = STUBS + 4 * index
            self._imports[stub] = symbols.get_symbol(relocation["r_info_sym"]).name
            self._writes += [(stub, RETURN), (relocation["r_offset"], stub.to_bytes(8, "little"))]

    def __getattr__(self, name):
        return lambda job, thread=0: self._call(self._entries[name], ctypes.addressof(job), thread)

    def _call(self, entry, job, thread):
        cpu = unicorn.Uc(unicorn.UC_ARCH_ARM64, unicorn.UC_MODE_ARM)
        cpu.ctl_set_cpu_model(self._model)
        cpu.mem_map(0, STACK)
        for address, data in self._writes:
            cpu.mem_write(address, data)
        cpu.hook_add(unicorn.UC_HOOK_MEM_UNMAPPED, _share)
        cpu.hook_add(unicorn.UC_HOOK_CODE, self._libc, begin=STUBS, end=END - 1)
        for name, value in {"X0": job, "X1": thread, "SP": STACK, "LR": END}.items():
            cpu.reg_write(getattr(arm, f"UC_ARM64_REG_{name}"), value)
        cpu.emu_start(entry, END)
        return cpu.reg_read(arm.UC_ARM64_REG_X0)

    def _libc(self, cpu, address, *_):
        target, source, size = (cpu.reg_read(arm.UC_ARM64_REG_X0 + number) for number in range(3))
        if self._imports[address] == "memset":
            data = bytes([source & 255]) * size
        else:
            assert self._imports[address] == "memcpy"
            data = bytes(cpu.mem_read(source, size)) if source < STACK else ctypes.string_at(source, size)
        if target < STACK:
            cpu.mem_write(target, data)
        else:
            ctypes.memmove(target, data, size)


def _share(cpu, _access, address, *_):
    """Lend the emulator the part of this process's mapping around `address` that it lacks."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, stop = (int(edge, 16) for edge in line.split()[0].split("-"))
        if start <= address < stop and line.split()[1].startswith("rw"):
            lent = [(first, last + 1) for first, last, _ in cpu.mem_regions()]
            start = max([start, *(last for _, last in lent if last <= address)])
            stop = min([stop, *(first for first, _ in lent if first > address)])
            cpu.mem_map_ptr(start, stop - start, unicorn.UC_PROT_READ | unicorn.UC_PROT_WRITE, start)
            return True
    return False
