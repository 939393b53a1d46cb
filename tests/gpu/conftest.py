"""These tests need a GPU, torch, triton and ckptsync's own dependencies, and no vLLM, Ray or network."""

import pytest
import torch


@pytest.fixture(autouse=True)
def gpu():
    if not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")
