"""The machine code (SASS) that ptxas makes of the kernels, read with cuobjdump and nvdisasm from their wheels."""

import os
import re
import sysconfig
from pathlib import Path

import pytest
from simulated import make
from support import ROOT, run

TOOLS = Path(sysconfig.get_path("purelib")) / "nvidia/cu13/bin"
ARCHS = ["sm_80", "sm_89", "sm_90a", "sm_120"]


class Kernel:
    def __init__(self, listing):
        self.name = listing.split()[0]
        self.code = {int(at, 16): text for at, text in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?)\s*;", listing)}

    def where(self, opcode):
        return {at for at, text in self.code.items() if re.match(rf"(@\S+\s+)?{opcode}\b", text)}

    def successors(self, at):
        """A predicate or an operand before a branch's target makes it conditional."""
        text = self.code[at]
        assert not re.search(r"\b(BRX|JMP|JMX)\b", text), f"{self.name} has a jump that cannot be followed: {text}"
        target = re.search(r"\b(?:BRA|CALL)\b.*\b0x([0-9a-f]+)$", text)
        goes_on = not re.fullmatch(r"EXIT|RET\S* .*|BPT\.TRAP.*|BRA(\.U)? 0x[0-9a-f]+", text)
        return ([int(target[1], 16)] if target else []) + ([at + 16] if goes_on and at + 16 in self.code else [])

    def reachable_from(self, start):
        reached, waiting = set(), self.successors(start)
        while waiting:
            at = waiting.pop()
            if at not in reached:
                reached.add(at)
                waiting += self.successors(at)
        return reached


def disassemble(path):
    """Returns an object file's kernels, by architecture."""
    listing = run(["cuobjdump", "-sass", path], PATH=f"{TOOLS}:{os.environ['PATH']}").stdout
    parts = re.split(r"code for (sm_\w+)", listing)[1:]
    return {
        arch: [Kernel(text) for text in code.split("Function : ")[1:]]
        for arch, code in zip(parts[::2], parts[1::2], strict=True)
    }


@pytest.fixture(scope="module")
def kernels():
    """The kernels of the trainer as it was built, and of a second build for the architectures that it lacks."""
    found = disassemble(ROOT / "build/train_moe.cu.o")
    if missing := [arch.removeprefix("sm_").removesuffix("a") for arch in ARCHS if arch not in found]:
        make(ROOT, "BIN=build/sass", f"CUDA_ARCHS={' '.join(missing)}", "build/sass/train_moe.cu.o")
        found |= disassemble(ROOT / "build/sass/train_moe.cu.o")
    return found


@pytest.mark.parametrize("arch", ARCHS)
def test_nothing_spills(kernels, arch):
    assert len(kernels[arch]) > 80
    assert [kernel.name for kernel in kernels[arch] if kernel.where("STL") or kernel.where("LDL")] == []


@pytest.mark.parametrize("arch", ARCHS)
def test_no_match_in_a_loop(kernels, arch):
    """ptxas adds a slow MATCH for a shuffle whose mask is known only at run time. The sort has one, in no loop."""
    for kernel in kernels[arch]:
        assert not any(at in kernel.reachable_from(at) for at in kernel.where("MATCH")), kernel.name
    assert all(kernel.where("MATCH") for kernel in kernels[arch] if "place_items" in kernel.name)
    attention = next(kernel for kernel in kernels[arch] if "attention_stored_q" in kernel.name)
    assert any(at in attention.reachable_from(at) for at in attention.where("HMMA"))  # so loops are found


def test_the_producer_has_no_fence_and_waits_for_no_copy(kernels):
    """The producer warps' code is all that is reachable from the instruction with which they give up registers."""
    gemms = [kernel for kernel in kernels["sm_90a"] if "wgmma_gemm_kernel" in kernel.name]
    assert len(gemms) == 16
    for kernel in gemms:
        [start] = kernel.where(r"USETMAXREG\.DEALLOC")
        producer = kernel.reachable_from(start)
        assert kernel.where("UTMALDG") and kernel.where("UTMALDG") | kernel.where("LDGSTS") <= producer
        assert not producer & (kernel.where("MEMBAR") | kernel.where("LDGDEPBAR") | kernel.where("HGMMA")), kernel.name
    assert sum(bool(kernel.where("UTMASTG")) for kernel in gemms) == 8
