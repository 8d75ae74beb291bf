"""What is patched in transformers, and why. Its Trainer has a folder of its own."""

from collections.abc import Iterator
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

from trl_gqa_adapter.models.families import HOOK_SEAM_TYPES, MODELING_MODULES, modeling_module
from trl_gqa_adapter.patches.edits import Edit, FindWrapper, SetAttribute, WrapAttribute, require
from trl_gqa_adapter.patches.table import Patch, Target, later, method

if TYPE_CHECKING:
    from . import adapters, attention, exported
else:
    adapters, attention, exported = later(__name__, "adapters attention exported")

LLAMA_LIKE_MODULES = list(map(modeling_module, HOOK_SEAM_TYPES))


def route_attention(modeling: ModuleType) -> Iterator[Edit]:
    from trl_gqa_adapter.attention import dispatch_seam, hook_seam  # these need torch

    if hasattr(modeling, "ALL_ATTENTION_FUNCTIONS"):
        functions = dispatch_seam.RoutedFunctions(modeling.ALL_ATTENTION_FUNCTIONS)
        yield SetAttribute(modeling, "ALL_ATTENTION_FUNCTIONS", functions)
        if hasattr(modeling, "eager_attention_forward"):
            eager = dispatch_seam.routed_eager(modeling.eager_attention_forward)
            yield SetAttribute(modeling, "eager_attention_forward", eager)
    elif modeling.__name__ in LLAMA_LIKE_MODULES:
        if hasattr(modeling, "eager_attention_forward"):  # written for dispatch, so the hook seam would not fit
            require(modeling, "ALL_ATTENTION_FUNCTIONS")
        require(modeling, "apply_rotary_pos_emb")
        yield hook_seam.RotationWrap(modeling)


def expose_plain_prompts(modeling: ModuleType) -> Iterator[Edit]:
    for class_name, each in list(vars(modeling).items()):
        if class_name.endswith("Attention") and isinstance(each, type):
            for name in ("adaption_prompt", "adaption_gate"):
                yield SetAttribute(each, name, attention.stock_attribute(name))


def get_config_dict(wrapper: FindWrapper) -> Target:
    """The method through which every model's config.json is read. Its class was renamed in transformers 5."""

    def edits(_: ModuleType) -> Iterator[Edit]:
        module = import_module("transformers.configuration_utils")
        owner = getattr(module, "PreTrainedConfig", None) or require(module, "PretrainedConfig")
        yield WrapAttribute(owner, "get_config_dict", wrapper)

    return edits


EXPORTED_CONFIG = Patch(
    "transformers.exported_config",
    "an exported model's config names a type that only this package knows, so that nothing runs it without its prompts",
    ["transformers.configuration_utils"],
    [get_config_dict(lambda: exported.get_config_dict)],
)
PATCHES = [
    Patch(
        "transformers.attention",
        "adds the prompt's term to the layer's own attention, before o_proj, for any head layout",
        MODELING_MODULES,
        [route_attention],
    ),
    Patch(
        "transformers.prompt_attributes",
        "scripts for stock PEFT read self_attn.adaption_prompt and self_attn.adaption_gate",
        LLAMA_LIKE_MODULES,
        [expose_plain_prompts],
    ),
    Patch(
        "transformers.generate",
        "works out the prompt's keys and values once for each generation, not for each token",
        ["transformers.generation.utils"],
        [method("GenerationMixin.generate", lambda: attention.generate)],
    ),
    Patch(
        "transformers.load_adapter",
        "from_pretrained(adapter_folder) and pipeline() refuse adaption prompts, and switching leaves two methods on",
        ["transformers.integrations.peft"],
        [
            method("PeftAdapterMixin.load_adapter", lambda: adapters.load_in_place),
            method("PeftAdapterMixin.add_adapter", lambda: adapters.add_adapter),
            method("PeftAdapterMixin.set_adapter", lambda: adapters.set_adapter),
            method("PeftAdapterMixin.enable_adapters", lambda: adapters.enable_adapters),
            method("PeftAdapterMixin.disable_adapters", lambda: adapters.disable_adapters),
            method("PeftAdapterMixin.delete_adapter", lambda: adapters.delete_adapter, optional=True),
        ],
    ),
    EXPORTED_CONFIG,
    Patch(
        "transformers.exported_model",
        "notes which revision a model is, gives an exported model its prompts, and refuses to save it without them",
        ["transformers.modeling_utils"],
        [
            method("PreTrainedModel.from_pretrained", lambda: exported.from_pretrained),
            method("PreTrainedModel.save_pretrained", lambda: exported.save_pretrained),
        ],
    ),
]
