"""What is patched in transformers, and why."""

from collections.abc import Iterator
from types import ModuleType

from trl_gqa_adapter import integrations as wrappers
from trl_gqa_adapter.models.families import HOOK_SEAM_TYPES, MODELING_MODULES, modeling_module
from trl_gqa_adapter.patches.edits import Edit, Patch, SetAttribute, WrapAttribute, require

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
    for class_name, attention in list(vars(modeling).items()):
        if class_name.endswith("Attention") and isinstance(attention, type):
            for name in ("adaption_prompt", "adaption_gate"):
                yield SetAttribute(attention, name, wrappers.transformers_attention.stock_attribute(name))


def scope_generation(module: ModuleType) -> Iterator[Edit]:
    mixin = require(module, "GenerationMixin")
    yield WrapAttribute(mixin, "generate", lambda: wrappers.transformers_attention.generate)


def manage_adapters(module: ModuleType) -> Iterator[Edit]:
    mixin = require(module, "PeftAdapterMixin")
    yield WrapAttribute(mixin, "load_adapter", lambda: wrappers.transformers_adapters.load_adapter)
    yield WrapAttribute(mixin, "add_adapter", lambda: wrappers.transformers_adapters.add_adapter)
    yield WrapAttribute(mixin, "set_adapter", lambda: wrappers.transformers_adapters.set_adapter)
    yield WrapAttribute(mixin, "enable_adapters", lambda: wrappers.transformers_adapters.enable_adapters)
    yield WrapAttribute(mixin, "disable_adapters", lambda: wrappers.transformers_adapters.disable_adapters)
    if hasattr(mixin, "delete_adapter"):
        yield WrapAttribute(mixin, "delete_adapter", lambda: wrappers.transformers_adapters.delete_adapter)


def prepare_training(module: ModuleType) -> Iterator[Edit]:
    trainer = require(module, "Trainer")
    yield WrapAttribute(trainer, "__init__", lambda: wrappers.trainer.init)
    yield WrapAttribute(trainer, "train", lambda: wrappers.trainer.train)


def report_progress(module: ModuleType) -> Iterator[Edit]:
    trainer = require(module, "Trainer")
    yield WrapAttribute(trainer, "log", lambda: wrappers.trainer_progress.log)
    yield WrapAttribute(trainer, "train", lambda: wrappers.trainer_progress.train)


def restore_every_adapter(module: ModuleType) -> Iterator[Edit]:
    trainer = require(module, "Trainer")
    yield WrapAttribute(trainer, "_load_from_checkpoint", lambda: wrappers.trainer_checkpoints.load_checkpoint)
    yield WrapAttribute(trainer, "_load_best_model", lambda: wrappers.trainer_checkpoints.load_best_model)
    yield WrapAttribute(
        module, "deepspeed_load_checkpoint", lambda: wrappers.trainer_checkpoints.load_deepspeed_checkpoint
    )
    if hasattr(trainer, "_save_optimizer_and_scheduler"):  # not on 4.34
        yield WrapAttribute(
            trainer, "_save_optimizer_and_scheduler", lambda: wrappers.trainer_checkpoints.save_optimizer
        )


def replace_neftune(module: ModuleType) -> Iterator[Edit]:
    yield WrapAttribute(require(module, "Trainer"), "train", lambda: wrappers.trainer_neftune.train)


def config_class(module: ModuleType) -> object:
    return getattr(module, "PreTrainedConfig", None) or require(module, "PretrainedConfig")


def read_exported_config(module: ModuleType) -> Iterator[Edit]:
    yield WrapAttribute(config_class(module), "get_config_dict", lambda: wrappers.transformers_exported.get_config_dict)


def load_exported_model(module: ModuleType) -> Iterator[Edit]:
    model = require(module, "PreTrainedModel")
    yield WrapAttribute(model, "from_pretrained", lambda: wrappers.transformers_exported.from_pretrained)
    yield WrapAttribute(model, "save_pretrained", lambda: wrappers.transformers_exported.save_pretrained)


EXPORTED_CONFIG = Patch(
    "transformers.exported_config",
    "an exported model's config names a type that only this package knows, so that nothing runs it without its prompts",
    ["transformers.configuration_utils"],
    read_exported_config,
)
PATCHES = [
    Patch(
        "transformers.attention",
        "adds the prompt's term to the layer's own attention, before o_proj, for any head layout",
        MODELING_MODULES,
        route_attention,
    ),
    Patch(
        "transformers.prompt_attributes",
        "scripts for stock PEFT read self_attn.adaption_prompt and self_attn.adaption_gate",
        LLAMA_LIKE_MODULES,
        expose_plain_prompts,
    ),
    Patch(
        "transformers.generate",
        "works out the prompt's keys and values once for each generation, not for each token",
        ["transformers.generation.utils"],
        scope_generation,
    ),
    Patch(
        "transformers.load_adapter",
        "from_pretrained(adapter_folder) and pipeline() refuse adaption prompts, and switching leaves two methods on",
        ["transformers.integrations.peft"],
        manage_adapters,
    ),
    Patch(
        "transformers.trainer_precision",
        "TRL casts a quantized model's prompts to bf16, where they hardly move, and Trainer saves one method only",
        ["transformers.trainer"],
        prepare_training,
    ),
    Patch(
        "transformers.trainer_checkpoints",
        "with several adapters, Trainer restores only some of them, or the wrong one, and no step sizes",
        ["transformers.trainer"],
        restore_every_adapter,
    ),
    Patch(
        "transformers.trainer_progress",
        "nothing shows whether an adapter that starts at zero has begun to learn",
        ["transformers.trainer"],
        report_progress,
    ),
    Patch(
        "transformers.neftune",
        "neftune_noise_alpha scales noise by the batch's length, reaches rollouts and doubles after a crash",
        ["transformers.trainer"],
        replace_neftune,
    ),
    EXPORTED_CONFIG,
    Patch(
        "transformers.exported_model",
        "gives an exported model its prompts, and refuses to save it without them",
        ["transformers.modeling_utils"],
        load_exported_model,
    ),
]
