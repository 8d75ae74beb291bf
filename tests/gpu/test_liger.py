"""Liger's real kernels. Without a GPU they run in Triton's interpreter. Its patches cannot be undone, so each case
has a process of its own."""

from importlib.util import find_spec

import pytest
import torch
from tiny import assert_near, needs
from training import ROOT, python, visible_gpu

pytestmark = [
    needs("4.57", "the GPU checks"),
    pytest.mark.skipif(not find_spec("liger_kernel"), reason="liger_kernel is not installed"),
]


@pytest.mark.parametrize("when", ["by_the_trainer", "before_loading"])
@pytest.mark.parametrize("model_type", ["llama", "gemma2"])
def test_training_gives_the_same_adapter(device, tmp_path, model_type, when):
    interpreted = {"TRITON_INTERPRET": "1"} if device.type == "cpu" else {}
    environment = interpreted | visible_gpu(device.type)
    python(ROOT / "tests/support/liger_worker.py", device.type, model_type, when, tmp_path, environment=environment)
    results = torch.load(tmp_path / "steps.pt")
    assert len(results["stock"]) == 3
    assert_near(results["liger"], results["stock"], 0.01)
