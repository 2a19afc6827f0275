"""Finds, in a kernel's TTGIR, operands that change while Hopper's tensor cores may still be reading them.

A `warp_group_dot` only starts a product. It is pending until a `warp_group_dot_wait {pendings = n}`, which waits for
all but the last n. Meanwhile a pipelined loop copies later tiles into a ring of buffers in shared memory, and if the
ring is too short, a copy lands on a tile that is being multiplied. To see that, this module steps through the kernel,
computing only the rings' indices. It takes both branches of an `if`, and goes round every loop several times.
"""

import operator
import re
from typing import NamedTuple

_TURNS = 8
"""More than any ring has buffers."""
_NAME = r"%[\w.$-]+(?:#\d+)?"
_STATEMENT = re.compile(rf'\s*(?:({_NAME})(?::\d+)? = )?"?(\w+\.[\w.]+)"?(.*)')
_ARITHMETIC = {"arith.addi": operator.add, "arith.select": lambda test, yes, no: yes if test else no}
_WRITES = ("ttg.async_copy_global_to_local", "ttg.local_store", "ttg.local_dealloc")
_VIEWS = ("ttg.memdesc_trans", "ttg.memdesc_reshape", "ttg.memdesc_subslice")


class _Tile(NamedTuple):
    allocation: str
    shape: str
    index: int | None = None
    """Which buffer of a ring; None for the whole allocation."""

    def overlaps(self, other):
        same_buffer = None in (self.index, other.index) or self.index == other.index
        return self.allocation == other.allocation and same_buffer


class _Dot(NamedTuple):
    tiles: list[_Tile]
    reads_registers: bool


def find_hazards(ttgir):
    """A sentence for each hazard. Raises `NotImplementedError` for a use of shared memory that it cannot follow."""
    walk = _Walk()
    walk.run(re.sub(r" loc\(.*", "", ttgir).splitlines())
    return sorted(walk.hazards)


class _Walk:
    def __init__(self):
        self.values = {}
        """The integers and tiles that are known, by name."""
        self.pending = []
        self.hazards = set()

    def run(self, lines):
        """Returns what the last `scf.yield` among the lines yields."""
        at, yielded = 0, []
        while at < len(lines):
            line, at = lines[at], at + 1
            if not (statement := _STATEMENT.match(line)):
                continue
            result, operation, rest = statement.groups()
            operands = [self.values.get(name) for name in re.findall(_NAME, rest)]
            if operation == "scf.for":
                closing = line[: len(line) - len(line.lstrip())] + "}"
                end = next(index for index in range(at, len(lines)) if lines[index].startswith(closing))
                self._loop(rest, lines[at:end])
                at, value = end + 1, None
            elif operation == "scf.yield":
                yielded, value = operands, None
            else:
                value = self._evaluate(result, operation, rest, operands)
            self.values[result] = value
        return yielded

    def _loop(self, header, body):
        carried = dict(re.findall(rf"({_NAME}) = ({_NAME})", header.partition("iter_args")[2]))
        values = [self.values.get(first) for first in carried.values()]
        for _ in range(_TURNS):
            self.values.update(zip(carried, values, strict=False))
            values = self.run(body)
            # The next turn needs those registers, and ptxas may not wait (triton-lang/triton, issue 11781).
            if any(dot.reads_registers for dot in self.pending):
                self.hazards.add("a dot that reads registers is still pending when its loop goes round")

    def _evaluate(self, result, operation, rest, operands):
        tiles = [operand for operand in operands if isinstance(operand, _Tile)]
        if operation == "arith.constant":
            integer = re.fullmatch(r" (-?\d+) : i32", rest)
            return int(integer[1]) if integer else None
        if operation in _ARITHMETIC and "memdesc" not in rest:
            return None if None in operands else _ARITHMETIC[operation](*operands)
        if operation == "arith.cmpi" and rest.startswith(" sge,"):
            return None if None in operands else operator.ge(*operands)
        if operation == "ttg.local_alloc":
            tile = _Tile(result, re.search(r"memdesc<(\w+)", rest)[1])
            self._write(operation, tile)
            return tile
        if operation == "ttg.memdesc_index" and None not in operands and tiles[0].index is None:
            return tiles[0]._replace(index=operands[1])
        if operation in _VIEWS and tiles:
            return tiles[0]
        if operation in _WRITES and tiles:
            self._write(operation, tiles[0])
        elif operation == "ttng.warp_group_dot" and len(tiles) == rest.count("!ttg.memdesc"):
            self.pending.append(_Dot(tiles, reads_registers=operands[0] not in tiles))
            if "isAsync = true" not in rest:
                self.pending.clear()
        elif operation == "ttng.warp_group_dot_wait":
            left = int(re.search(r"pendings = (\d+)", rest)[1])
            self.pending = self.pending[-left:] if left else []
        elif (tiles or "memdesc" in rest) and operation != "ttg.local_load":
            raise NotImplementedError(f"cannot follow {operation}{rest}")
        return None

    def _write(self, operation, tile):
        if any(tile.overlaps(read) for dot in self.pending for read in dot.tiles):
            self.hazards.add(f"too few buffers in {tile.shape}: {operation} overwrites one that a pending dot reads")
