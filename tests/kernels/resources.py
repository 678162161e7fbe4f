"""Compile each kernel as the operators launch it, for a GPU that is absent, and print ptxas's report as JSON lines.

This is a script because Triton reads TRITON_INTERPRET once, and the other tests need it set.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptxas

import hgclr_kernels as operators

SEED = torch.zeros(1, dtype=torch.int32)
DROPOUT = operators.Dropout(0.1, SEED, 2)
LAYOUT = operators.SequenceLayout(np.array([32]), SEED, torch.zeros((2, 4), dtype=torch.int32), 512)


def run_backward(outputs):
    outputs = [output for output in (outputs if isinstance(outputs, tuple) else [outputs]) if output.requires_grad]
    torch.autograd.backward(outputs, [torch.ones_like(output) for output in outputs])


def launch_operators(dtype, width, head_size, label_count, depth, *, modern):
    """Launch what one encoder needs. The kernels do not run, so the values are arbitrary."""

    def allocate(*shape, dtype=dtype):
        return torch.zeros(shape, dtype=dtype, requires_grad=True)

    head_count = width // head_size
    window = 64 if modern else None
    dropout = None if modern else DROPOUT
    norm = torch.nn.LayerNorm(width, bias=not modern)
    bias = None if modern else allocate(width, dtype=torch.float32)
    hidden = allocate(32, width)
    indices = torch.zeros(32, dtype=torch.int32)
    options = {"window": window, "dropout": dropout, "backend": "triton"}
    projections = allocate(32, 3, head_count, head_size)
    run_backward(operators.compute_attention(projections, LAYOUT, **options))
    run_backward(operators.compute_attention(projections[:, 1:], LAYOUT, cls_queries=projections[:2, 0], **options))
    options = {"branch_bias": bias, "dropout": dropout, "pre_norm": modern, "fused": True}
    run_backward(operators.add_and_normalize(hidden, hidden, norm, **options))
    run_backward(operators.apply_gelu(hidden, bias, gated=modern, fused=True))
    run_backward(operators.apply_dropout(hidden, DROPOUT, fused=True))
    run_backward(operators.gather_rows(allocate(9, width, dtype=torch.float32), indices, dtype, fused=True))
    if modern:
        run_backward(operators.apply_rotary(projections, *torch.zeros(2, 32, head_size // 2), fused=True))
    ancestors = torch.zeros((depth, 30), dtype=torch.int32)
    tree = operators.TreeBias(ancestors, torch.zeros(depth, 30), torch.zeros(2 * depth + 1))
    run_backward(operators.compute_tree_attention(allocate(30, 3, 8, width // 8), tree, dropout=DROPOUT, fused=True))
    targets = torch.zeros((2, label_count), dtype=torch.bool)
    run_backward(
        operators.select_tokens(hidden, allocate(label_count, width), targets, indices, indices, 0.1, fused=True)
    )
    run_backward(operators.compute_nt_xent(hidden, hidden, 0, 0.1, fused=True))


def describe_kernel(compiled, capability):
    ptx = compiled.asm["ptx"]
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "k.ptx").write_text(ptx)
        target = re.search(r"\.target (\w+)", ptx)[1]
        command = [get_ptxas(capability).path, "-v", f"--gpu-name={target}", "k.ptx", "-o", "k.cubin"]
        log = subprocess.run(command, cwd=directory, check=True, capture_output=True, text=True).stderr
    return {
        "kernel": compiled.name,
        "registers": int(re.search(r"Used (\d+) registers", log)[1]),
        "spilled": sum(map(int, re.findall(r"(\d+) bytes spill", log))),
        "shared": compiled.metadata.shared,
        "has_products": "tt.dot" in compiled.asm["ttir"],
        "tensor_cores": "mma" in ptx,
        "atomics": bool(re.search(r"\b(atom|red)\.", ptx)),
    }


CASES = {
    "BERT-base": ((torch.bfloat16, 768, 64, 141, 2), False),
    "MiniLM": ((torch.bfloat16, 384, 32, 5000, 8), False),
    "ModernBERT-large": ((torch.bfloat16, 1024, 64, 20_000, 4), True),
    "TinyBERT": ((torch.bfloat16, 312, 26, 103, 3), False),
    "float32": ((torch.float32, 768, 64, 103, 4), False),
}


def main(capability, case_names):
    target = GPUTarget("cuda", capability, 32)
    driver = SimpleNamespace(
        get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target
    )
    triton.runtime.driver.set_active(driver)
    run = triton.JITFunction.run
    for name in case_names or CASES:

        def compile_only(kernel, *arguments, warmup, name=name, **options):
            compiled = run(kernel, *arguments, warmup=True, **options)
            print(json.dumps({"case": name} | describe_kernel(compiled, capability)), flush=True)

        triton.JITFunction.run = compile_only
        sizes, modern = CASES[name]
        launch_operators(*sizes, modern=modern)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
