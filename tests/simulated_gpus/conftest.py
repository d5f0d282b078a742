import os

import pytest

if "SIMULATED_GPUS_SM" not in os.environ:
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture
def calls():
    """What MXNet hands to the CUDA libraries during the test, in any process."""
    from tests.simulated_gpus.harness import Calls

    return Calls()
