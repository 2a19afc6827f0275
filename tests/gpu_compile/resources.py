"""What a compiled GPU kernel uses, and the limits that it must keep."""

import re
import subprocess
from typing import NamedTuple

TRITON_ARCHITECTURES = (80, 90)
CUDA_ARCHITECTURES = (75, 80, 90)
SHARED_LIMIT = 99 * 1024
"""What a block can have on every GPU from sm_80 on; sm_86 and sm_89 offer the least."""
SM_75_SHARED_LIMIT = 64 * 1024


class Kernel(NamedTuple):
    name: str
    architecture: int
    registers: int
    stack_bytes: int
    """Spills, and arrays that did not stay in registers."""
    shared_bytes: int
    sass: str

    def __repr__(self):
        return f"{self.name} on sm_{self.architecture}: {self.registers} registers, {self.shared_bytes} B shared"

    def longest_loop(self):
        """The instructions from the target of a backward branch up to that branch."""
        code = {int(address, 16): text for address, text in re.findall(r"/\*([0-9a-f]{4,})\*/\s+([^;]+);", self.sass)}
        branches = ((re.search(r"\bBRA\b.*0x([0-9a-f]+)", text), address) for address, text in code.items())
        loops = (range(int(target[1], 16), address + 1, 16) for target, address in branches if target)
        return [code[address] for address in max(loops, key=len)]

    def check(self, registers=255):
        assert self.stack_bytes == 0, f"{self} spills {self.stack_bytes} B"
        assert 0 < self.registers <= registers, f"{self}, over {registers} registers"
        limit = SM_75_SHARED_LIMIT if self.architecture == 75 else SHARED_LIMIT
        assert self.shared_bytes <= limit, f"{self}, over {limit} B"


def read_kernels(cuobjdump, binary):
    """Every kernel in a cubin or a compiled module."""
    listing = subprocess.run([cuobjdump, "-res-usage", "-sass", binary], capture_output=True, text=True, check=True)
    kernels = []
    for section in listing.stdout.split("Fatbin elf code"):
        code = dict(re.findall(r"Function : (\S+)\n(.*?)\n\s*\.{10}", section, re.DOTALL))
        for name, *usage in re.findall(r"Function (\S+):\s+REG:(\d+) STACK:(\d+) SHARED:(\d+)", section):
            architecture = int(re.search(r"code for sm_(\d+)", section)[1])
            kernels.append(Kernel(name, architecture, *map(int, usage), code[name]))
    return kernels
