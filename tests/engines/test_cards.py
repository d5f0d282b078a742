import os
import subprocess
import sys
from pathlib import Path

import pytest

# The most shared memory that a block may have, by compute capability.
SHARED_KIB = {86: 99, 90: 227, 100: 227}


@pytest.mark.parametrize("capability", SHARED_KIB)
def test_the_forward_kernel_fits_in_shared_memory(capability):
    # In a process of its own, since this one may hold Triton's interpreter.
    printed = subprocess.check_output(
        [sys.executable, "-m", "tests.engines.compile_worker", str(capability)],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"TRITON_INTERPRET": "0"},
    )
    half, single, centers = map(int, printed.split())
    assert (
        0
        < min(half, single, centers)
        <= max(half, single, centers)
        <= SHARED_KIB[capability] * 1024
    )
