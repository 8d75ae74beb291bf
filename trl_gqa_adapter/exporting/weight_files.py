"""Writes a model's weights and config, one small shard at a time, so that few folded tensors exist at once."""

import copy
import itertools
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from tqdm.auto import tqdm

from trl_gqa_adapter.errors import AdapterError
from trl_gqa_adapter.exporting.folding import Folding
from trl_gqa_adapter.models.base_weights import compute_dtype
from trl_gqa_adapter.storage import exported

MOST_SHARDS = 40
SMALLEST_SHARD = 2**22  # bytes


def write_weights(model: Any, folder: Path, stem: str, with_index: bool) -> None:
    pieces = Folding(model).pieces()
    outside = next(pieces)
    skeleton = _skeleton(model, outside)
    expected = skeleton.state_dict()
    size = sum(tensor.nbytes for tensor in expected.values())
    shards: list[Path] = []
    sizes = {}
    with tqdm(total=size, desc="Exporting", unit="B", unit_scale=True) as progress:
        for tensors in _batches(itertools.chain([outside], pieces), max(size // MOST_SHARDS, SMALLEST_SHARD)):
            tensors = {key: tensor for key, tensor in tensors.items() if key in expected}
            progress.update(sum(expected.pop(key).nbytes for key in tensors))
            sizes.update({key: tensor.nbytes for key, tensor in tensors.items()})
            shards.append(_write_shard(skeleton, tensors, folder, f"{len(shards)}.part"))
    if expected:
        raise AdapterError(f"The model lacks {min(expected)}, which its class has. It has been changed since loading.")
    if len(shards) == 1 and not with_index:
        shards[0].rename(folder / f"{stem}.safetensors")
        return
    files = {}
    for number, shard in enumerate(shards, 1):
        shard = shard.rename(folder / f"{stem}-{number:05}-of-{len(shards):05}.safetensors")
        with safe_open(shard, "pt") as opened:
            files.update(dict.fromkeys(opened.keys(), shard.name))
    index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": files}
    (folder / f"{stem}.safetensors.index.json").write_text(json.dumps(index, indent=2), encoding="utf-8")


def _skeleton(model: Any, outside: dict[str, Tensor]) -> Any:
    """The bare model without values. Its `save_pretrained` knows the names that each tensor has in a file."""
    config = copy.deepcopy(model.config)
    for name in (exported.KEY, "transformers_weights"):
        vars(config).pop(name, None)
    paths = {module: path for path, module in model.named_modules()}
    tables = [model.get_input_embeddings(), model.get_output_embeddings()]
    if tables[1] is not None and len({outside[f"{paths[each]}.weight"].data_ptr() for each in tables}) > 1:
        config.tie_word_embeddings = getattr(config, "text_config", config).tie_word_embeddings = False
    with torch.device("meta"):
        return type(model)(config).to(compute_dtype(model))


def _batches(pieces: Iterator[dict[str, Tensor]], least_bytes: int) -> Iterator[dict[str, Tensor]]:
    batch: dict[str, Tensor] = {}
    for piece in pieces:
        batch.update(piece)
        piece.clear()
        if sum(tensor.nbytes for tensor in batch.values()) >= least_bytes:
            yield batch
            batch.clear()
    if batch:
        yield batch


def _write_shard(skeleton: Any, tensors: dict[str, Tensor], folder: Path, name: str) -> Path:
    for key, tensor in tensors.items():
        if tensor.is_floating_point() and tensor.numel() and not all(map(torch.isfinite, tensor.aminmax())):
            raise AdapterError(
                f"{key} would hold NaN or inf. The run diverged, or {tensor.dtype} is too narrow for it."
            )
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        skeleton.save_pretrained(scratch, state_dict=tensors, max_shard_size=2**50, safe_serialization=True)
        shard = Path(scratch, "model.safetensors").rename(folder / name)
        for file in Path(scratch).iterdir():  # the config, and remote code
            file.replace(folder / file.name)
    tensors.clear()
    return shard
