import functools

import pytest
import transformers
from tiny import save, tiny_model


@pytest.fixture
def base():
    """Wide enough for FlashAttention's heads and bitsandbytes' blocks."""
    return tiny_model(hidden_size=128, intermediate_size=128, num_attention_heads=4)


@pytest.fixture
def load(base, tmp_path, device):
    folder = save(base, tmp_path / "base")
    return functools.partial(transformers.AutoModelForCausalLM.from_pretrained, folder, device_map={"": device})


@pytest.fixture
def on_device(device):
    """Trainer's options."""
    return {"use_cpu": device.type == "cpu"}
