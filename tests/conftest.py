import os

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # trl reports each trainer. Read on the Hub's import.

import pytest
import torch
from hypothesis import settings
from models import tiny_model, tiny_tokenizer

if torch.cuda.is_available():  # Builds run there, and some tests compare their bytes.
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True, warn_only=True)

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("quick")


def pytest_configure(config):
    config.addinivalue_line("markers", "generated: fails until a generated page is written again")


@pytest.fixture
def tokenizer():
    return tiny_tokenizer("byte_level")


@pytest.fixture
def model(tokenizer):
    return tiny_model("llama", tokenizer)
