import os

import pytest
import torch
from accelerate.state import AcceleratorState
from tiny import save, since, tiny_model
from training import word_tokenizer

import trl_gqa_adapter
import trl_gqa_adapter.auto


def pytest_addoption(parser):
    parser.addoption("--device", choices=["cpu", "cuda"], default="cpu", help="where tests/gpu runs")


def pytest_configure(config):
    if config.getoption("device") == "cuda" and not torch.cuda.is_available():
        raise pytest.UsageError("--device cuda was given, but torch sees no GPU.")


@pytest.fixture
def device(request):
    return torch.device("cuda", 0) if request.config.getoption("device") == "cuda" else torch.device("cpu")


@pytest.fixture(autouse=True)
def fresh_state(monkeypatch):
    if not since("4.47"):  # these Trainers cannot read their own rng_state.pth under torch 2.6 and later
        monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    torch.manual_seed(0)
    yield
    trl_gqa_adapter.patch()
    AcceleratorState._reset_state(True)
    os.environ.pop("ACCELERATE_MIXED_PRECISION", None)  # TrainingArguments leaves it set for the next test


@pytest.fixture
def base():
    return tiny_model()


@pytest.fixture(scope="session")
def base_folder(tmp_path_factory):
    folder = save(tiny_model(), tmp_path_factory.mktemp("base"))
    word_tokenizer().save_pretrained(folder)
    return folder
