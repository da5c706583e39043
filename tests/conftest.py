import pytest
from hypothesis import settings
from models import tiny_model, tiny_tokenizer

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("quick")


@pytest.fixture
def tokenizer():
    return tiny_tokenizer("byte_level")


@pytest.fixture
def model(tokenizer):
    return tiny_model("llama", tokenizer)
