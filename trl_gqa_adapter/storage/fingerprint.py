"""A cheap fingerprint of a base's weights: hashes of a sample that crosses every row and column of each."""

import hashlib
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn

from trl_gqa_adapter.compat import uncompiled
from trl_gqa_adapter.models.base_weights import has_plain_weights
from trl_gqa_adapter.models.decoder import base_children, base_of, unwrapped
from trl_gqa_adapter.stacking.lower_adapters import fingerprints
from trl_gqa_adapter.tuner.extra_modules import EXTRA_CLASS, original_module

LEAST_SAMPLE = 4096
RENAMED_BETWEEN_RELEASES = ("model", "language_model")  # parts of a path
NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")

Digests = Mapping[str, list[str]]  # by key in the bare model: hashes in bf16 and in fp16, or none if it is unreadable
# By the kind of weight, such as "layers.*.mlp.up_proj.weight": the layers that were read, and their joint hashes.
Fingerprint = dict[str, dict[str, str]]


def digests_of(base: nn.Module) -> dict[str, list[str]]:
    """Adapters in the model do not count. It must not be sharded."""
    found = {}
    for prefix, module, is_merged_into in _base_modules(base, ""):
        is_readable = has_plain_weights(module) and not is_merged_into
        for name, weight in module.named_parameters(recurse=False):
            found[prefix + name] = fingerprints([_sample(weight)]) if is_readable else []
    return found


def _base_modules(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module, bool]]:
    module = unwrapped(uncompiled(module))
    is_merged_into = isinstance(module, BaseTunerLayer) and module.merged
    module = base_of(original_module(module) if isinstance(module, EXTRA_CLASS) else module)
    yield prefix, module, is_merged_into
    if not isinstance(module, BaseTunerLayer):  # on peft 0.6, a LoRA layer holds the base's weight itself
        for name, child in base_children(module).items():
            yield from _base_modules(child, f"{prefix}{name}.")


def _sample(weight: Tensor) -> Tensor:
    if weight.dim() < 2 or not weight.numel():
        return weight.detach().flatten().cpu()
    matrix = weight.detach().flatten(0, -2)
    rows, columns = matrix.shape
    steps = torch.arange(min(max(rows, columns, LEAST_SAMPLE), matrix.numel()), device=matrix.device)
    return matrix[steps % rows, (steps + steps // math.lcm(rows, columns)) % columns].cpu()  # along the diagonals


def fingerprint_of(digests: Digests) -> Fingerprint:
    found = {}
    for kind, by_layer in _by_kind_and_layer(digests).items():
        if layers := [layer for layer, hashes in by_layer.items() if all(hashes)]:
            found[kind] = {"layers": " ".join(layers), "hashes": " ".join(_joint_hashes(by_layer, layers))}
    return found


def differing_kinds(fingerprint: Fingerprint, digests: Digests, names_are_alike: bool) -> list[str]:
    """Unless `names_are_alike`, a kind that the model lacks is taken to have been renamed, and is passed over."""
    found, differing = _by_kind_and_layer(digests), []
    for kind, entry in fingerprint.items():
        hashes = _joint_hashes(found.get(kind, {}), entry["layers"].split(" "))
        if (kind in found or names_are_alike) and set(hashes).isdisjoint(entry["hashes"].split()):
            differing.append(kind)
    return differing


def _by_kind_and_layer(digests: Digests) -> dict[str, dict[str, list[list[str]]]]:
    found: dict[str, dict[str, list[list[str]]]] = defaultdict(lambda: defaultdict(list))
    for key, hashes in digests.items():
        path = ".".join(part for part in key.split(".") if part not in RENAMED_BETWEEN_RELEASES)
        found[NUMBER.sub("*", path)][next(iter(NUMBER.findall(path)), "")].append(hashes)
    return found


def _joint_hashes(by_layer: Mapping[str, list[list[str]]], layers: Iterable[str]) -> list[str]:
    by_dtype = zip(*(hashes for layer in layers for hashes in by_layer.get(layer, ())), strict=False)
    return [hashlib.sha256("".join(hashes).encode()).hexdigest()[:16] for hashes in by_dtype]
