import os
import subprocess
import sys
from pathlib import Path

import pytest

# The most shared memory that a block may have, by compute capability.
SHARED_KIB = {86: 99, 90: 227, 100: 227}


@pytest.mark.slow
@pytest.mark.parametrize("capability", SHARED_KIB)
def test_the_kernels_compile_and_fit_in_shared_memory(capability):
    # In a process of its own, since this one may hold Triton's interpreter.
    printed = subprocess.check_output(
        [sys.executable, "-m", "tests.engines.compile_worker", str(capability)],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        text=True,
    )
    names, sizes = zip(*map(str.split, printed.splitlines()))
    assert {"_exponentials", "_candidates", "_chunk_logits"} <= set(names)
    assert 0 < max(map(int, sizes)) <= SHARED_KIB[capability] * 1024
