import pytest
import torch

from tests.cuda.steps import null_gpu_count


@pytest.fixture(scope="session")
def cuda():
    if not torch.cuda.is_available():
        pytest.skip("it needs ./dev cuda")


@pytest.fixture(scope="session")
def null_gpu():
    if null_gpu_count("launches") is None:
        pytest.skip("it needs ./dev cuda on a machine without a GPU")
