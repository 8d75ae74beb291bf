"""Moves an adapter's tensors between the model and stock PEFT's keys, and checks that they fit.

A tensor is matched by its layer's index. The rest of the path differs between transformers releases and model classes.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from trl_gqa_adapter.adapter.compat import named_arguments
from trl_gqa_adapter.adapter.layer import adaption_layers
from trl_gqa_adapter.adapter.plan import Plan, make_plan, modules_named
from trl_gqa_adapter.errors import AdapterError

SAVED_KEY = re.compile(r"(?:^|\.)(?P<index>\d+)\.\w+\.(?P<kind>adaption_prompt|adaption_gate)$")
MODEL_KEY = re.compile(r"(?P<path>(?:.*\.)?(?P<index>\d+)\.\w+)\.adaption\.adapters\.(?P<adapter>[^.]+)\.(?P<kind>\w+)")


def get_state_dict(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    named = named_arguments(original, args, kwargs)
    model, name = named["model"], named.get("adapter_name", "default")
    if named.get("unwrap_compiled"):
        model = getattr(model, "_orig_mod", model)
    prompts = _prompts_by_layer(model, name)
    if not prompts:
        return original(*args, **kwargs)
    state_dict = model.state_dict() if named.get("state_dict") is None else named["state_dict"]
    matches = {key: MODEL_KEY.fullmatch(key) for key in state_dict}
    saved = original(**{**named, "state_dict": {key: state_dict[key] for key, match in matches.items() if not match}})
    for key, match in matches.items():
        if match and match["adapter"] == name and match["kind"] != "scales":
            tensor = state_dict[key].detach()
            tensor = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
            if tensor.is_meta or tensor.numel() == 0:
                raise AdapterError(f"{key} is offloaded or partitioned. Gather it, as Trainer.save_model() does.")
            saved[f"{match['path']}.{match['kind']}"] = tensor * prompts[int(match["index"])].scale(match["kind"])
    return saved


def set_state_dict(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    named = named_arguments(original, args, kwargs)
    model, name = named["model"], named.get("adapter_name", "default")
    prompts = _prompts_by_layer(model, name)
    if not prompts:
        return original(*args, **kwargs)
    tensors = named["peft_model_state_dict"]
    check_fit(model, make_plan(model, model.peft_config[name]), tensors, named.get("ignore_mismatched_sizes", False))
    if any(parameter.is_meta for prompt in prompts.values() for parameter in prompt.parameters()):
        raise AdapterError(f"Adapter {name!r} is offloaded and cannot be overwritten. Load under another adapter_name.")
    others = {key: tensor for key, tensor in tensors.items() if not SAVED_KEY.search(key)}
    result = original(**{**named, "peft_model_state_dict": others})
    for (index, kind), tensor in _by_layer(tensors).items():
        _copy_into(getattr(prompts[index], kind), tensor, prompts[index].scale(kind))
    result.missing_keys[:] = [key for key in result.missing_keys if not MODEL_KEY.fullmatch(key)]
    return result


def check_fit(model: nn.Module, plan: Plan, tensors: Mapping[str, Tensor], any_head_size: bool = False) -> None:
    """Raise unless the tensors are a whole adapter for this model."""
    found = _by_layer(tensors)
    layers, wanted = sorted({index for index, _ in found}), list(plan.attentions)
    if set(layers) - set(wanted):
        raise AdapterError(
            f"The adapter has tensors for layers {layers}, but its config asks for this model's top {len(wanted)} "
            f"attention layers, {wanted}. It was made for a base of another depth, or with other adapter_layers."
        )
    expected = {(index, kind): shape for index in wanted for kind, shape in plan.shapes(index).items()}
    if missing := [f"{kind} of layer {index}" for index, kind in expected if (index, kind) not in found]:
        raise AdapterError(f"Adapter tensors are missing: {', '.join(missing)}.")
    for (index, kind), shape in expected.items():
        if tuple(found[index, kind].shape) != shape:
            raise AdapterError(
                f"{kind} of layer {index} has shape {tuple(found[index, kind].shape)}, but this model and config need "
                f"{shape}. It was made for a base of another width (hidden_size), or with another adapter_len or gate."
            )
    _check_extra_modules(model, plan.config, tensors, any_head_size)


def _check_extra_modules(model: nn.Module, config: Any, tensors: Mapping[str, Tensor], any_size: bool) -> None:
    if config.trainable_token_indices and not any(key.endswith("trainable_tokens_delta") for key in tensors):
        raise AdapterError("Adapter tensors are missing: the rows of trainable_token_indices.")
    for name in config.modules_to_save or ():
        for path, module in modules_named(model, name):
            tail = re.sub(r".*\.(?=\d+\.)", "", path) if re.search(r"\.\d+\.", path) else name
            for part, parameter in getattr(module, "original_module", module).named_parameters():
                saved = next((t for key, t in tensors.items() if f".{key}".endswith(f".{tail}.{part}")), None)
                if saved is None:
                    raise AdapterError(f"Adapter tensors are missing: {path}.{part}, which this adapter trains.")
                shape = tuple(getattr(parameter, "ds_shape", parameter.shape))
                if tuple(saved.shape) != shape and not any_size:
                    raise AdapterError(
                        f"{path}.{part} has shape {tuple(saved.shape)} in the adapter and {shape} in the model. Give "
                        "the base the num_labels or the vocabulary size (resize_token_embeddings) it was trained with."
                    )


def _by_layer(tensors: Mapping[str, Tensor]) -> dict[tuple[int, str], Tensor]:
    return {(int(m["index"]), m["kind"]): tensor for key, tensor in tensors.items() if (m := SAVED_KEY.search(key))}


def _prompts_by_layer(model: nn.Module, name: str) -> dict[int, Any]:
    return {layer.index: layer.adapters[name] for layer in adaption_layers(model) if name in layer.adapters}


@torch.no_grad()
def _copy_into(parameter: Any, tensor: Tensor, scale: float) -> None:
    tensor = tensor.to(parameter.device, parameter.dtype) / scale
    if hasattr(parameter, "device_mesh") and not hasattr(tensor, "device_mesh"):  # sharded by FSDP2
        from torch.distributed.tensor import distribute_tensor

        tensor = distribute_tensor(tensor, parameter.device_mesh, parameter.placements)
    parameter.copy_(tensor)
