import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import hgclr_kernels

CAPABILITIES = (80, 90)


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU compiles and runs the kernels in the other tests")
def test_every_kernel_compiles_without_spills_or_atomics():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, Path(__file__).with_name("resources.py")]
    processes = [subprocess.Popen([*command, str(sm)], env=environment, stdout=subprocess.PIPE) for sm in CAPABILITIES]
    outputs = [process.communicate()[0] for process in processes]
    assert [process.returncode for process in processes] == [0, 0]
    source = "".join(path.read_text() for path in Path(hgclr_kernels.__file__).parent.glob("*.py"))
    for output in outputs:
        kernels = [json.loads(line) for line in output.splitlines()]
        assert len({kernel["kernel"] for kernel in kernels}) == len(
            re.findall(r"def (?!launch|compile)\w+_kernel\(", source)
        )
        for kernel in kernels:
            assert kernel["spilled"] == 0, kernel
            assert not kernel["atomics"], kernel
            assert kernel["tensor_cores"] == kernel["has_products"], kernel
            assert kernel["shared"] <= 99 * 1024, kernel  # The limit of the smallest Ampere and Ada GPUs.
