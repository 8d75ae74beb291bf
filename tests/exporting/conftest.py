import pytest
from transformers import AutoModelForCausalLM


@pytest.fixture
def base(base_folder):
    return AutoModelForCausalLM.from_pretrained(base_folder)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "deep/out"
