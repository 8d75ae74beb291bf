"""What is patched in vLLM, and why. vLLM's own plugin loader turns these on, and none of the others."""

from typing import TYPE_CHECKING

from trl_gqa_adapter.patches.table import Patch, function, later, method
from trl_gqa_adapter.patches.transformers import EXPORTED_CONFIG

if TYPE_CHECKING:
    from . import loading
else:
    (loading,) = later(__name__, "loading")

# The targets are optional so that, on a later vLLM without them, other models go on working. An export then fails on
# its prompts' tensors.
PATCHES = [
    EXPORTED_CONFIG,
    Patch(
        "vllm.load_format",
        "refuses the load formats that would serve an exported model without its prompts",
        ["vllm.config.vllm"],
        [method("VllmConfig.__post_init__", lambda: loading.check_config, optional=True)],
    ),
    Patch(
        "vllm.prompts",
        "adds an exported model's prompts to its attention layers",
        ["vllm.model_executor.model_loader.utils"],
        [function("initialize_model", lambda: loading.initialize_model, optional=True)],
    ),
]
