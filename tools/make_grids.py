"""Writes src/quant/grids.c from the tables in the `gguf` package. grids.h explains the form."""

from pathlib import Path

from gguf import quants

TARGET = Path(__file__).resolve().parent.parent / "src" / "quant" / "grids.c"
ENTRIES_A_LINE = 8
HEAD = """\
/* Written by tools/make_grids.py; do not edit. The values are constants of the GGUF format, taken
 * from the `gguf` Python package (MIT licence, copyright the ggml authors). */
#include "quant/grids.h"
"""
GRIDS = {
    "iq2_xxs": quants.IQ2_XXS,
    "iq2_xs": quants.IQ2_XS,
    "iq2_s": quants.IQ2_S,
    "iq1": quants.IQ1_S,
    "iq3_xxs": quants.IQ3_XXS,
    "iq3_s": quants.IQ3_S,
}
LEVELS = {
    "iq4": quants.IQ4_NL.kvalues,
    "fp4": quants.MXFP4.kvalues,
    "iq2": quants.IQ2_XXS.grid_map,
}


def pack(values: list[int], levels: tuple[float, ...]) -> int:
    """Four values take a byte each; eight take a nibble each, as indices into the levels."""
    if len(values) == 8:
        values = [levels.index(values[j]) | levels.index(values[j + 4]) << 4 for j in range(4)]
    return int.from_bytes(bytes(values), "little")


def grid_table(name: str, entries: list[int]) -> str:
    lines = [f"const uint32_t hr_{name}_grid[{len(entries)}] = {{"]
    for at in range(0, len(entries), ENTRIES_A_LINE):
        lines.append("   " + "".join(f" {e:#010x}," for e in entries[at : at + ENTRIES_A_LINE]))
    return "\n".join([*lines, "};\n"])


def main() -> None:
    parts = [HEAD, "// clang-format off"]
    for name, levels in LEVELS.items():
        items = ", ".join(map(str, levels))
        parts.append(f"const int8_t hr_{name}_levels[{len(levels)}] = {{\n    {items},\n}};\n")
    for name, kind in GRIDS.items():
        kind.init_grid()  # type: ignore[no-untyped-call]
        assert kind.grid is not None
        rows = kind.grid.reshape(kind.grid_shape).astype(int).tolist()
        parts.append(grid_table(name, [pack(row, kind.grid_map) for row in rows]))
    TARGET.write_text("\n".join(parts) + "// clang-format on\n", encoding="utf-8")


if __name__ == "__main__":
    main()
