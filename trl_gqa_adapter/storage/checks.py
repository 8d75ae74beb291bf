"""Works out where each tensor of a file belongs, and raises unless they are a whole, sound adapter for the model."""

from collections.abc import Collection, Container, Iterable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from trl_gqa_adapter.errors import AdapterError
from trl_gqa_adapter.models.base_weights import embedding_tables
from trl_gqa_adapter.models.shards import state_on_every_rank
from trl_gqa_adapter.storage.keys import is_of_a_part, is_wrapped_base, plain_key, stable_key
from trl_gqa_adapter.tuner.extra_modules import modules_named
from trl_gqa_adapter.tuner.plan import Plan

TOKEN_ROWS = "token_adapter.trainable_tokens_delta"
# PEFT saves a resized embedding with everything in its extra, so these repeat what the file holds elsewhere.
REPEATS = (".modules_to_save.", ".trainable_tokens_original", ".trainable_tokens_delta.")


@dataclass
class CheckedTensors:
    parts: list[dict[str, Tensor]]  # in the order of the plan's parts
    # The rest is by plain key.
    weights: dict[str, Tensor] = field(default_factory=dict)  # for the adapter's copy if it has one, or else the base
    base_weights: dict[str, Tensor] = field(default_factory=dict)  # for the base, even where there is a copy
    token_rows: dict[str, Tensor] = field(default_factory=dict)  # by the path of their table


def check_tensors(
    model: nn.Module, plan: Plan, tensors: Mapping[str, Tensor], skips_other_sizes: bool = False
) -> CheckedTensors:
    rest = dict(tensors)
    checked = CheckedTensors(_take_parts(plan, rest))
    if rest or plan.config.modules_to_save or plan.config.trainable_token_indices:
        _take_the_rest(model, plan, rest, checked, skips_other_sizes)
    return checked


def base_tensors(model: nn.Module) -> dict[str, tuple[str, Tensor]]:
    """By plain key: the key in the model's state dict, and the tensor."""
    state = state_on_every_rank(model)
    return {
        plain_key(key): (key, tensor)
        for key, tensor in state.items()
        if not is_of_a_part(key) and not any(each in key for each in REPEATS)
    }


def embedding_paths(model: PreTrainedModel) -> list[str]:
    tables = embedding_tables(model)
    return [plain_key(path) for path, module in model.named_modules() if module in tables]


def _take_parts(plan: Plan, tensors: dict[str, Tensor]) -> list[dict[str, Tensor]]:
    names = {name for part in plan.parts for name in part.shapes()}
    keys = [key for key in tensors if key.rpartition(".")[2] in names]
    by_place = {stable_key(plain_key(key)): key for key in keys}
    if len(by_place) < len(keys):
        raise AdapterError(f"The file holds two tensors for one place, such as {min({*keys} - {*by_place.values()})}.")
    layers = sorted({int(index) for place in by_place if (index := place.partition(".")[0]).isdigit()})
    if set(layers) - set(wanted := sorted({part.index for part in plan.parts})):
        raise AdapterError(
            f"The adapter has tensors for layers {layers}, but its config asks for this model's layers {wanted}. It "
            "was made for a base of another depth, or with other adapter_layers."
        )
    places = [{name: f"{part.index}.{part.path}.{name}" for name in part.shapes()} for part in plan.parts]
    stand_ins = [part.values_if_absent() for part in plan.parts]
    optional = [each for each, values in zip(places, stand_ins, strict=True) if values is not None]
    if not any(place in by_place for each in optional for place in each.values()):
        for each in optional:
            each.clear()
    absent = [place.split(".") for each in places for place in each.values() if place not in by_place]
    if absent:
        listed = ", ".join(f"{name} of layer {index} ({'.'.join(path)})" for index, *path, name in absent[:4])
        raise AdapterError(f"Adapter tensors are missing: {listed}{', and more' if len(absent) > 4 else ''}.")
    found = []
    for part, each, stand_in in zip(plan.parts, places, stand_ins, strict=True):
        found.append({name: tensors.pop(by_place[place]) for name, place in each.items()} or stand_in or {})
        for name, shape in part.shapes().items() if each else ():
            _check_values(by_place[each[name]], found[-1][name])
            if tuple(found[-1][name].shape) != shape:
                raise AdapterError(
                    f"{name} of layer {part.index} has shape {tuple(found[-1][name].shape)}, but this model and config "
                    f"need {shape}. It was made for a base of another width (hidden_size), or with another config."
                )
    return found


def _take_the_rest(
    model: nn.Module, plan: Plan, tensors: dict[str, Tensor], checked: CheckedTensors, skips_other_sizes: bool
) -> None:
    base, token_counts = base_tensors(model), _token_counts(model, plan)
    copied = [plain_key(path) for name in plan.config.modules_to_save or () for path, _ in modules_named(model, name)]
    buffers = {plain_key(name) for name, _ in model.named_buffers(remove_duplicate=False)}
    trained = [key for key in base if _is_under(key, copied) and key not in buffers]
    places = _places(tensors, base, trained, embedding_paths(model), token_counts)
    rows = {key.rpartition(".")[0] for saved_key, key in places.items() if saved_key.endswith(TOKEN_ROWS)}
    copies = {key for saved_key, key in places.items() if not is_wrapped_base(saved_key)}
    if missing := [key for key in trained if key not in copies]:
        raise AdapterError(f"Adapter tensors are missing: {missing[0]}, which this adapter trains.")
    if token_counts.keys() - rows:
        raise AdapterError("Adapter tensors are missing: the rows of trainable_token_indices.")
    for saved_key, key in places.items():
        tensor, present = tensors[saved_key], base[key][1]
        if present.dtype.is_floating_point:
            _check_values(saved_key, tensor)
        shape = tuple(getattr(present, "ds_shape", present.shape))
        target = checked.base_weights if is_wrapped_base(saved_key) else checked.weights
        if saved_key.endswith(TOKEN_ROWS):
            target, key = checked.token_rows, key.rpartition(".")[0]
            shape = (token_counts[key], *shape[1:])
        if tuple(tensor.shape) == shape:
            target[key] = tensor
        elif not skips_other_sizes:
            raise AdapterError(
                f"{key} has shape {tuple(tensor.shape)} in the adapter and {shape} in the model. Give the base the "
                "num_labels or the vocabulary size (resize_token_embeddings) that it was trained with."
            )


def _places(
    saved_keys: Iterable[str],
    base: Container[str],
    trained: list[str],
    tables: list[str],
    token_tables: Collection[str],
) -> dict[str, str]:
    """The plain key in this model for each key of the file. A table's trainable rows get that of its weight."""
    expected = {*trained, *(f"{path}.weight" for path in (*tables, *token_tables))}
    places, dropped = {}, []
    for saved_key in saved_keys:
        key = plain_key(saved_key).replace(TOKEN_ROWS, "weight")
        if key not in base and len(alike := [each for each in expected if stable_key(each) == stable_key(key)]) == 1:
            key = alike[0]
        is_of_a_table = any(f".{path.rpartition('.')[2]}." in f".{key}" for path in tables)
        has_no_rows = saved_key.endswith(TOKEN_ROWS) and key.rpartition(".")[0] not in token_tables
        is_repeat = any(each in saved_key for each in REPEATS) or (has_no_rows and bool(token_tables))  # or a tied head
        if is_of_a_table and is_repeat:
            continue
        if key in base and not has_no_rows:
            places[saved_key] = key
        else:
            dropped.append(saved_key)
    if dropped:
        raise AdapterError(
            f"The file holds {len(dropped)} tensor(s) that neither its config nor this model has a place for, and "
            f"that would be dropped: {', '.join(dropped[:4])}."
        )
    return places


def _is_under(key: str, paths: list[str]) -> bool:
    return any(key.startswith(f"{path}.") for path in paths)


def _token_counts(model: PreTrainedModel, plan: Plan) -> dict[str, int]:
    """How many rows each table trains, by its path."""
    tokens = plan.config.trainable_token_indices
    if isinstance(tokens, dict):
        return {plain_key(path): len(rows) for name, rows in tokens.items() for path, _ in modules_named(model, name)}
    table = model.get_input_embeddings()
    return {plain_key(path): len(tokens) for path, module in model.named_modules() if tokens and module is table}


def _check_values(key: str, tensor: object) -> None:
    if not isinstance(tensor, Tensor) or not tensor.dtype.is_floating_point:
        kind = getattr(tensor, "dtype", type(tensor).__name__)
        raise AdapterError(f"{key} holds {kind}, an integer or other type that is not floating-point.")
    is_whole = type(tensor) in (Tensor, nn.Parameter) and not tensor.is_meta
    if is_whole and not torch.isfinite(tensor.float()).all():
        kind = "NaN" if tensor.isnan().any() else "inf"
        raise AdapterError(f"{key} is not finite: it holds {kind}. The run that saved it has probably diverged.")
