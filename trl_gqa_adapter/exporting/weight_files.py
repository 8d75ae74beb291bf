"""Writes a model's weights and config, one small shard at a time, so that few folded tensors exist at once."""

import copy
import itertools
import json
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from accelerate import init_empty_weights
from safetensors import SafetensorError, safe_open
from torch import Tensor
from tqdm.auto import tqdm
from transformers import PretrainedConfig, PreTrainedModel

from trl_gqa_adapter import compat
from trl_gqa_adapter.errors import AdapterError
from trl_gqa_adapter.exporting.folding import Folding
from trl_gqa_adapter.models.base_weights import compute_dtype, embedding_tables
from trl_gqa_adapter.models.rope import OTHER_ROPE, has_other_rope, mean_log_frequency
from trl_gqa_adapter.storage import exported

MOST_SHARDS = 40
SMALLEST_SHARD = 2**22  # bytes
KEPT_IN_FP32 = ("_keep_in_fp32_modules", "_keep_in_fp32_modules_strict")


class WeightWriter:
    """Making one raises if the model's tensors are not those that its class would load."""

    def __init__(self, model: PreTrainedModel, dtype: torch.dtype | None) -> None:
        folding = Folding(model, dtype)
        unfolded = folding.unfolded()
        pieces = folding.pieces()
        outside = next(pieces)
        self.tied_key = _tied_key(model, outside)
        self.pieces = itertools.chain(iter([outside]), pieces)
        self.skeleton = _skeleton(model, self.tied_key is not None, dtype or compute_dtype(model))
        _check_keys(unfolded, self.skeleton.state_dict(), type(model).__name__)
        if has_other_rope(self.skeleton, mean_log_frequency(model)):
            raise AdapterError(f"{OTHER_ROPE} Undo that change.")
        kept = [name for attribute in KEPT_IN_FP32 for name in getattr(model, attribute, None) or ()]
        self.dtypes = {key: tensor.dtype for key, tensor in unfolded.items() if key != self.tied_key}
        for key, own in self.dtypes.items():
            stays_in_fp32 = own == torch.float32 and any(name in key for name in kept)
            if dtype is not None and own.is_floating_point and not stays_in_fp32:
                self.dtypes[key] = dtype
        self.size = sum(unfolded[key].numel() * each.itemsize for key, each in self.dtypes.items())

    def write(self, folder: Path, stem: str, with_index: bool) -> None:
        if (free := shutil.disk_usage(folder).free) < self.size:
            raise OSError(
                f"The disk is too full: the export needs {self.size / 1e6:,.0f} MB, and {free / 1e6:,.0f} are free."
            )
        shards: list[Path] = []
        with tqdm(total=self.size, desc="Exporting", unit="B", unit_scale=True) as progress:
            for tensors in self._batches():
                size = sum(tensor.nbytes for tensor in tensors.values())
                shards.append(self._write_shard(tensors, folder, f"{len(shards)}.part"))
                progress.update(size)
        if len(shards) == 1 and not with_index:
            shards[0].rename(folder / f"{stem}.safetensors")
            return
        files = {}
        for number, shard in enumerate(shards, 1):
            shard = shard.rename(folder / f"{stem}-{number:05}-of-{len(shards):05}.safetensors")
            with safe_open(shard, "pt") as opened:
                files.update(dict.fromkeys(opened.keys(), shard.name))
        index = {"metadata": {"total_size": self.size}, "weight_map": files}
        (folder / f"{stem}.safetensors.index.json").write_text(json.dumps(index, indent=2), encoding="utf-8")

    def _batches(self) -> Iterator[dict[str, Tensor]]:
        batch: dict[str, Tensor] = {}
        for piece in self.pieces:
            piece.pop(self.tied_key or "", None)
            if added := piece.keys() - self.dtypes.keys():
                raise AdapterError(f"Folding makes {min(added)}, which the model's class would drop.")
            while piece:
                key, tensor = piece.popitem()
                # safetensors refuses two tensors that share their memory.
                is_shared = any(tensor.data_ptr() == other.data_ptr() for other in batch.values())
                batch[key] = tensor.to(self.dtypes[key], copy=is_shared)
            if sum(tensor.nbytes for tensor in batch.values()) >= max(self.size // MOST_SHARDS, SMALLEST_SHARD):
                yield batch
                batch.clear()
        if batch:
            yield batch

    def _write_shard(self, tensors: dict[str, Tensor], folder: Path, name: str) -> Path:
        for key, tensor in tensors.items():
            if tensor.is_floating_point() and tensor.numel() and not all(map(torch.isfinite, tensor.aminmax())):
                raise AdapterError(
                    f"{key} would hold NaN or inf. The run diverged, the base is damaged, or the dtype is too narrow."
                )
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            try:
                self.skeleton.save_pretrained(
                    scratch, state_dict=tensors, max_shard_size=2**50, safe_serialization=True
                )
            except SafetensorError as error:
                raise OSError(f"The weights could not be written. Is the disk full? {error}") from error
            shard = Path(scratch, "model.safetensors").rename(folder / name)
            for file in Path(scratch).iterdir():  # the config, and remote code
                if file.name != "generation_config.json":
                    file.replace(folder / file.name)
        return shard


def _tied_key(model: PreTrainedModel, outside: Mapping[str, Tensor]) -> str | None:
    """The head's key, if it is tied to the embeddings and folding has left it so."""
    paths = {module: path for path, module in model.named_modules()}
    keys = [f"{paths[table]}.weight" for table in embedding_tables(model)]
    is_tied = any(getattr(config, "tie_word_embeddings", False) for config in _with_towers(model.config))
    return keys[1] if is_tied and len(keys) == 2 and len({outside[key].data_ptr() for key in keys}) == 1 else None


def _with_towers(config: PretrainedConfig) -> list[PretrainedConfig]:
    return [config, *(each for each in vars(config).values() if isinstance(each, PretrainedConfig))]


def _skeleton(model: PreTrainedModel, is_tied: bool, dtype: torch.dtype) -> PreTrainedModel:
    """The bare model without values. Its `save_pretrained` knows the names that each tensor has in a file."""
    config = copy.deepcopy(model.config)
    for each in _with_towers(config):
        # `LlamaForCausalLM` can load another type's files. It then saves its own type, so the names must be its own.
        for name in (exported.KEY, "transformers_weights", "model_type"):
            vars(each).pop(name, None)
        vars(each).update({name: dtype for name in ("dtype", "torch_dtype") if vars(each).get(name)})
    if not is_tied and len(embedding_tables(model)) == 2:
        config.tie_word_embeddings = getattr(config, "text_config", config).tie_word_embeddings = False
    # Buffers stay real, since some modules read theirs.
    with init_empty_weights(), compat.no_init_weights(), torch.random.fork_rng(devices=[]):
        skeleton = type(model)(config).to(dtype)
    if skeleton.can_generate():  # transformers refuses to save some that it loads, and the real one is written apart
        skeleton.generation_config = type(skeleton.generation_config)()
    return skeleton


def _check_keys(tensors: Mapping[str, Tensor], expected: Mapping[str, Tensor], class_name: str) -> None:
    changed = "The model has been changed since it was loaded"
    if missing := expected.keys() - tensors.keys():
        raise AdapterError(f"{changed}: it lacks {min(missing)}, which a {class_name} has.")
    if extra := tensors.keys() - expected.keys():
        raise AdapterError(f"{changed}: it has {min(extra)}, which a {class_name} would drop.")
    for key, tensor in tensors.items():
        if tensor.shape != expected[key].shape:
            shapes = f"{tuple(tensor.shape)}, and its config says {tuple(expected[key].shape)}"
            raise AdapterError(f"{changed}: {key} has shape {shapes}.")
