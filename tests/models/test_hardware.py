import sys

import pytest

from tests.ranks.launching import run

# Only a process's first call can go wrong, so each try is a fork of one that has computed nothing else.
FIRST_CALLS = """
import os
import numpy as np
import torch
import grpo.models.hardware

angles = np.linspace(0, 1000, 2**15, dtype=np.float32)
expected, wrong = np.cos(angles.astype(float)), 0
for _ in range(1500):
    if not (child := os.fork()):
        torch.set_num_threads(8)
        torch.ones(400_000).add_(1)
        os._exit(int(np.abs(torch.from_numpy(angles).cos().numpy() - expected).max() > 1e-6))
    wrong += bool(os.waitpid(child, 0)[1])
print("wrong:", wrong)
"""


@pytest.mark.slow
def test_a_first_cosine_on_many_threads_is_exact(tmp_path):
    """Without our import, about one try in 200 is wrong on an Intel CPU with AVX-512."""
    assert "wrong: 0" in run([sys.executable, "-c", FIRST_CALLS], tmp_path)
