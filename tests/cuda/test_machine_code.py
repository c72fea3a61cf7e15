"""What nvcc makes of the kernels for sm_90. Reads build/."""

import os
import re
import subprocess
from importlib.metadata import files
from pathlib import Path

import pytest

LIBRARY = Path(__file__).parents[2] / "build/kernels/libthresher_cuda.a"


def installed(program):
    return next(f.locate() for f in files(f"nvidia-cuda-{program}") if f.name == program)


def cuobjdump(*options):
    return subprocess.run(
        [installed("cuobjdump"), *options, LIBRARY],
        env=os.environ | {"NVDISASM_PATH": str(installed("nvdisasm").parent)},
        capture_output=True,
        text=True,
        check=True,
    ).stdout


@pytest.fixture(scope="module")
def kernels():
    """The opcodes of each kernel, by its mangled name."""
    parts = re.split(r"Function : (\S+)", cuobjdump("--dump-sass", "--gpu-architecture", "sm_90"))
    opcode = re.compile(r"^\s+/\*[0-9a-f]{4,}\*/\s+(?:@\S+ )?([A-Z][\w.]*)", re.MULTILINE)
    return {name: opcode.findall(code) for name, code in zip(parts[1::2], parts[2::2], strict=True)}


def count(opcodes, pattern):
    return sum(re.match(pattern, each) is not None for each in opcodes)


def all_named(kernels, name):
    # A mangled name has its length before it, which tells ScanKernel from CUB's DeviceScanKernel.
    found = [opcodes for mangled, opcodes in kernels.items() if f"{len(name)}{name}" in mangled]
    assert found
    return found


# A thread has 4 vectors of e, and 4 of g in fp32 or 2 in either of the two narrow types.
@pytest.mark.parametrize("name", ["ScanKernel", "CommitKernel"])
def test_passes_load_16_bytes_at_a_time(kernels, name):
    for opcodes in all_named(kernels, name):
        assert count(opcodes, r"LDG\.E\.128\.STRONG") >= 4 + 4 + 2 + 2


def test_commit_stores_16_bytes_at_a_time(kernels):
    for opcodes in all_named(kernels, "CommitKernel"):
        assert count(opcodes, r"STG\.E\.128") >= 4 + 4 + 2 + 2


# A thread has 4 vectors of θ, 2 or 4 of e, and w as it has g above. θ is not stored.
def test_a_replicas_sweep_moves_16_bytes_at_a_time(kernels):
    for opcodes in all_named(kernels, "AbsorbKernel"):
        assert count(opcodes, r"LDG\.E\.128\.STRONG") >= 4 + 2 + (4 + 2 + 2)
        assert count(opcodes, r"STG\.E\.128") >= 2 + (4 + 2 + 2)


def test_nothing_spills(kernels):
    usage = cuobjdump("--dump-resource-usage", "--gpu-architecture", "sm_90")
    assert re.findall(r"STACK:(\d+) .*LOCAL:(\d+)", usage) == [("0", "0")] * len(kernels)
    assert len(kernels) >= 9
    assert [name for name, opcodes in kernels.items() if count(opcodes, "LDL|STL")] == []


def test_there_is_code_from_volta_to_blackwell_where_the_toolkit_has_it():
    offered = subprocess.check_output(["nvcc", "--list-gpu-code"], text=True).split()
    wanted = {f"sm_{number}" for number in (70, 75, 80, 86, 89, 90, 100, 120)} & set(offered)
    assert set(re.findall(r"sm_\d+", cuobjdump("--list-elf"))) == wanted
    assert "sm_90" in cuobjdump("--list-ptx")
