"""Moves one adapter's tensors between the model and the keys that stock PEFT saves them under."""

from collections.abc import Iterator, Mapping
from operator import attrgetter

from torch import Tensor, nn
from transformers import PreTrainedModel

from trl_gqa_adapter.compat import parameter_names
from trl_gqa_adapter.errors import AdapterError
from trl_gqa_adapter.models.base_weights import vocabulary_size
from trl_gqa_adapter.models.shards import is_left_out_by_fsdp1, is_sharded_tensor, laid_out_as, times, whole
from trl_gqa_adapter.storage.checks import TOKEN_ROWS, CheckedTensors, base_tensors, embedding_paths
from trl_gqa_adapter.storage.keys import Paths, plain_key, stable_key, without_inner_modules
from trl_gqa_adapter.tuner.extra_modules import token_layer
from trl_gqa_adapter.tuner.record import Adapter


def saved_tensors(model: nn.Module, adapter: Adapter, state_dict: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Pick the adapter's tensors out of the model's state dict, at their true values."""
    paths, saved = Paths(model), {}
    if is_left_out_by_fsdp1(model):
        return {}
    for plan, part in adapter.planned_parts():
        for name in part.tensor_names:
            key = without_inner_modules(f"{paths[plan.host]}.{name}")
            saved[key] = times(_whole(state_dict, f"{paths[part]}.{name}"), part.step_size(name))
    buffers = set(model.buffers()) if adapter.extras else set()
    for saved_key, key, tensor in _extra_keys(paths, adapter):
        is_left_out_buffer = key not in state_dict and tensor in buffers
        saved[saved_key] = tensor if is_left_out_buffer else _whole(state_dict, key)
    return saved


def base_embeddings(model: nn.Module, saved_by_peft: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Of what PEFT would save, the base's own embeddings, which it adds after they were resized or on request."""
    wanted = {f"{path}.{name}" for path in embedding_paths(model) for name in ("weight", "bias")}
    return {key: tensor for key, tensor in saved_by_peft.items() if plain_key(key) in wanted}


def saved_vocabulary_size(model: PreTrainedModel, tensors: dict[str, Tensor]) -> int | None:
    """That of the embeddings among an adapter's tensors, if there are any."""
    tables = {stable_key(f"{path}.weight") for path in embedding_paths(model)}
    return next(
        (len(tensor) for key, tensor in reversed(tensors.items()) if stable_key(plain_key(key)) in tables), None
    )


def resize_embeddings(model: PreTrainedModel, size: int | None) -> None:
    """For a freshly loaded base, whose new rows an adapter's file then fills."""
    if size not in (None, vocabulary_size(model.config)):
        fits_new_rows = "mean_resizing" in parameter_names(model.resize_token_embeddings)  # slowly, and in vain
        model.resize_token_embeddings(size, **({"mean_resizing": False} if fits_new_rows else {}))


def load_tensors(model: nn.Module, adapter: Adapter, checked: CheckedTensors) -> None:
    paths, state_dict = Paths(model), {}
    targets: dict[str, Tensor] = {}
    for part, tensors in zip(adapter.parts, checked.parts, strict=True):
        for name, tensor in tensors.items():
            key = f"{paths[part]}.{name}"
            state_dict[key], targets[key] = part.in_steps(name, tensor), getattr(part, name)
    rest = {**checked.weights, **{f"{path}.{TOKEN_ROWS}": rows for path, rows in checked.token_rows.items()}}
    for saved_key, key, target in _extra_keys(paths, adapter):
        if plain_key(saved_key) in rest:
            state_dict[key], targets[key] = rest.pop(plain_key(saved_key)), target
    if for_the_base := {**checked.base_weights, **{key: rest[key] for key in checked.weights if key in rest}}:
        base = base_tensors(model)
        for plain, tensor in for_the_base.items():
            key, target = base[plain]
            state_dict[key], targets[key] = tensor, target
    if offloaded := next((key for key, target in targets.items() if target.is_meta), None):
        raise AdapterError(f"{offloaded} is offloaded and cannot be overwritten. Load before offloading.")
    # Not a copy into each parameter: FSDP's hooks on this method know how its shards are laid out.
    result = model.load_state_dict({key: laid_out_as(targets[key], state_dict[key]) for key in targets}, strict=False)
    if result.unexpected_keys:
        raise AdapterError(
            f"The model did not take {result.unexpected_keys[0]}. A module around it may have renamed it."
        )


def _extra_keys(paths: Paths, adapter: Adapter) -> Iterator[tuple[str, str, Tensor]]:
    """For each tensor in the adapter's extras: its key in a file, its key in the state dict, and the tensor."""
    for extra in adapter.extras:
        if (rows := token_layer(extra)) is None:
            module = extra.modules_to_save[adapter.name]
            for name in adapter.copied_names[extra]:
                yield f"{paths[extra]}.{name}", f"{paths[module]}.{name}", attrgetter(name)(module)
        elif not rows.tied_adapter:
            key = f"{paths[extra]}.{TOKEN_ROWS}"
            yield key, f"{key}.{adapter.name}", rows.trainable_tokens_delta[adapter.name]


def _whole(state_dict: Mapping[str, Tensor], key: str) -> Tensor:
    if key not in state_dict:
        raise AdapterError(f"The state dict has no {key}. Pass the state dict of the model that is being saved.")
    tensor = whole(state_dict[key].detach())
    if not is_sharded_tensor(tensor) and (tensor.is_meta or tensor.numel() == 0):
        raise AdapterError(f"{key} is offloaded or partitioned. Gather it, as Trainer.save_model() does.")
    return tensor
