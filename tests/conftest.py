import pytest
import torch
from accelerate.state import AcceleratorState
from tiny import save, tiny_model
from training import word_tokenizer

import trl_gqa_adapter
import trl_gqa_adapter.auto


@pytest.fixture(autouse=True)
def fresh_state():
    torch.manual_seed(0)
    yield
    trl_gqa_adapter.patch()
    AcceleratorState._reset_state(True)


@pytest.fixture
def base():
    return tiny_model()


@pytest.fixture(scope="session")
def base_folder(tmp_path_factory):
    folder = save(tiny_model(), tmp_path_factory.mktemp("base"))
    word_tokenizer().save_pretrained(folder)
    return folder
