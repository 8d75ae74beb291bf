"""What is patched in transformers, and why."""

from collections.abc import Iterator
from types import ModuleType

from trl_gqa_adapter.adapter.families import HOOK_SEAM_TYPES, MODELING_MODULES, modeling_module
from trl_gqa_adapter.patches.edits import Edit, Patch, SetAttribute, ours, require, wrap_attribute


def route_attention(modeling: ModuleType) -> Iterator[Edit]:
    from trl_gqa_adapter.adapter import dispatch_seam, hook_seam  # these need torch

    if hasattr(modeling, "ALL_ATTENTION_FUNCTIONS"):
        functions = dispatch_seam.RoutedFunctions(modeling.ALL_ATTENTION_FUNCTIONS)
        yield SetAttribute(modeling, "ALL_ATTENTION_FUNCTIONS", functions)
        if hasattr(modeling, "eager_attention_forward"):
            eager = dispatch_seam.routed_eager(modeling.eager_attention_forward)
            yield SetAttribute(modeling, "eager_attention_forward", eager)
    elif modeling.__name__ in map(modeling_module, HOOK_SEAM_TYPES):
        if hasattr(modeling, "eager_attention_forward"):  # written for dispatch, so the hook seam would not fit
            require(modeling, "ALL_ATTENTION_FUNCTIONS")
        yield wrap_attribute(modeling, "apply_rotary_pos_emb", hook_seam.record_query)


def scope_generation(module: ModuleType) -> Iterator[Edit]:
    mixin = require(module, "GenerationMixin")
    yield wrap_attribute(mixin, "generate", ours("adapter.prompt_states.generate_with_cached_prompts"))


def load_by_folder(module: ModuleType) -> Iterator[Edit]:
    mixin = require(module, "PeftAdapterMixin")
    yield wrap_attribute(mixin, "load_adapter", ours("adapter.loading.load_into_transformers_model"))


def keep_precision(module: ModuleType) -> Iterator[Edit]:
    trainer = require(module, "Trainer")
    yield wrap_attribute(trainer, "__init__", ours("adapter.in_trainer.init_in_full_precision"))
    yield wrap_attribute(trainer, "train", ours("adapter.in_trainer.train_in_full_precision"))


def restore_every_adapter(module: ModuleType) -> Iterator[Edit]:
    trainer = require(module, "Trainer")
    yield wrap_attribute(trainer, "_load_from_checkpoint", ours("adapter.in_trainer.load_checkpoint"))
    yield wrap_attribute(trainer, "_load_best_model", ours("adapter.in_trainer.load_best_model"))


def replace_neftune(module: ModuleType) -> Iterator[Edit]:
    yield wrap_attribute(require(module, "Trainer"), "train", ours("neftune.callback.train_with_callback"))


PATCHES = [
    Patch(
        "transformers.attention",
        "adds the prompt's term to the layer's own attention, before o_proj, for any head layout",
        MODELING_MODULES,
        route_attention,
    ),
    Patch(
        "transformers.generate",
        "works out the prompt's keys and values once for each generation, not for each token",
        ["transformers.generation.utils"],
        scope_generation,
    ),
    Patch(
        "transformers.load_adapter",
        "from_pretrained(adapter_folder) and pipeline() refuse adaption prompts",
        ["transformers.integrations.peft"],
        load_by_folder,
    ),
    Patch(
        "transformers.trainer_precision",
        "TRL casts a quantized model's adapter to bf16, where most of a prompt never moves",
        ["transformers.trainer"],
        keep_precision,
    ),
    Patch(
        "transformers.trainer_checkpoints",
        "with several adapters, Trainer restores only some of them, or the wrong one",
        ["transformers.trainer"],
        restore_every_adapter,
    ),
    Patch(
        "transformers.neftune",
        "neftune_noise_alpha scales noise by the batch's length, reaches rollouts and doubles after a crash",
        ["transformers.trainer"],
        replace_neftune,
    ),
]
