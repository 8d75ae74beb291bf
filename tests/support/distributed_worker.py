"""One rank of tests/patches/trainer/test_distributed.py. It saves what it saw, to compare with one process."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.fsdp
import transformers
from tiny import IDS, since, tiny_model, tokens, trainable, trained_adapter
from training import first_layer_inputs, sft_trainer

import trl_gqa_adapter.auto  # noqa: F401
from trl_gqa_adapter import LlamaAdapterConfig, NEFTuneCallback
from trl_gqa_adapter.neftune.noise import EmbeddingNoise
from trl_gqa_adapter.neftune.parallel import join_in_rank_order, measure_for, whole_lengths

SPLIT_LENGTHS = torch.tensor([[3] * 3 + [11] * 11 + [2] * 2, [5] * 5 + [0] * 11])  # a packed row and a padded one
SPLIT_ROWS = {
    "input_ids": tokens(2, 16) * (SPLIT_LENGTHS > 0),
    "attention_mask": (SPLIT_LENGTHS > 0).long(),
    "position_ids": torch.tensor([[*range(3), *range(11), *range(2)], [*range(16)]]),
}
HAS_FSDP2 = hasattr(dist.fsdp, "fully_shard")
FSDP2_ROWS = tokens(2, 12, seed=2)  # on IDS, the two ranks' gate gradients happen to cancel


def start(dtype=torch.float32):
    return trained_adapter(tiny_model().to(dtype), LlamaAdapterConfig(task_type="CAUSAL_LM")).train()


def sft_gradients(folder, rows_per_rank):
    """One step on the same eight rows, however they are spread over ranks."""
    model, found = start(), {}
    trainer = sft_trainer(model, folder, max_steps=1, per_device_train_batch_size=rows_per_rank, max_grad_norm=0.0)
    trainer.train_dataset = [{"input_ids": row.roll(shift).tolist()} for row in IDS for shift in range(4)]
    trainer.data_collator = lambda rows: (
        dict.fromkeys(["input_ids", "labels"], torch.tensor([r["input_ids"] for r in rows]))
        | {"attention_mask": torch.ones(len(rows), 12, dtype=torch.long)}
    )
    trainer.create_optimizer().register_step_pre_hook(
        lambda *_: found.update({name: value.grad.clone() for name, value in trainable(model).items()})
    )
    trainer.train()
    trainer.save_model()
    return trainer, found


def noise_on_one_batch(folder):
    model = start()
    trainer = sft_trainer(model, folder, callbacks=[NEFTuneCallback], max_steps=1)
    trainer.data_collator = lambda _: {"input_ids": IDS, "labels": IDS, "attention_mask": torch.ones_like(IDS)}
    with first_layer_inputs(model) as seen:
        trainer.train()
    return seen[0][0] - model.get_input_embeddings().weight[IDS]


def run_fsdp2(folder):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
    from torch.distributed.tensor import DTensor

    def sharded(model):
        options = {"mesh": init_device_mesh("cpu", (2,))}
        options["mp_policy"] = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
        for layer in model.get_base_model().model.layers:
            fully_shard(layer, **options)
        return fully_shard(model, **options)

    model, ids = sharded(start(torch.bfloat16)), FSDP2_ROWS[dist.get_rank()][None]
    if since("4.35"):
        model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
    assert all(isinstance(value, DTensor) and value.dtype == torch.float32 for value in trainable(model).values())
    model(input_ids=ids, labels=ids).loss.backward()
    found = {name: value.grad.full_tensor() for name, value in trainable(model).items()}
    torch.optim.AdamW(trainable(model).values(), lr=1e-3).step()
    weights = {name: value.detach().full_tensor() for name, value in trainable(model).items()}

    model.save_pretrained(str(folder / f"rank{dist.get_rank()}"))
    fresh = sharded(start(torch.bfloat16))
    fresh.load_adapter(str(folder / f"rank{dist.get_rank()}"), "default", is_trainable=True)
    assert all(torch.equal(value.full_tensor(), weights[name]) for name, value in trainable(fresh).items())
    return {"gradients": found, "weights": weights}


def noise_under_context_parallelism():
    """Through torch's own sharding, which deals each rank a chunk from either end of the row."""
    from accelerate import ParallelismConfig
    from torch.distributed.tensor.experimental import context_parallel

    parallelism, model, found = ParallelismConfig(cp_size=2), tiny_model().train(), {}
    mesh = parallelism.get_device_mesh("cpu")["cp"]
    EmbeddingNoise(model, 5.0, "example", lambda: True, measure_for(parallelism))
    model.model.layers = torch.nn.ModuleList()  # torch has no context-parallel attention for a CPU
    batch = {name: value.clone() for name, value in SPLIT_ROWS.items()}
    lengths = SPLIT_LENGTHS.clone()
    buffers = [*batch.values(), lengths]
    with context_parallel(mesh, buffers=buffers, buffer_seq_dims=[1] * 4, no_restore_buffers=set(buffers)):
        table = model.get_input_embeddings()
        table.register_forward_hook(lambda _, args, out: found.update(noise=(out - table.weight[args[0]]).detach()))
        model(**batch, use_cache=False)
    return found["noise"], lengths


def lengths_under_sequence_parallelism():
    """DeepSpeed gives each rank one piece of the row, in order."""
    own = {name: value.chunk(2, -1)[dist.get_rank()] for name, value in SPLIT_ROWS.items()}
    return whole_lengths(own["input_ids"], own, lambda part: join_in_rank_order(part, None))


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    folder = Path(sys.argv[1])
    trainer, found = sft_gradients(folder / "ddp", rows_per_rank=4)
    assert isinstance(trainer.model_wrapped, torch.nn.parallel.DistributedDataParallel) and dist.get_world_size() == 2
    weights = {name: value.detach() for name, value in trainable(trainer.model).items()}
    results = {"ddp": {"gradients": found, "weights": weights}, "noise": noise_on_one_batch(folder / "noise")}
    if HAS_FSDP2:
        results["fsdp2"] = run_fsdp2(folder / "fsdp2")
    results["sequence parallel"] = lengths_under_sequence_parallelism()
    if since("4.57"):
        results["context parallel"] = noise_under_context_parallelism()
    torch.save(results, folder / f"rank{dist.get_rank()}.pt")
    dist.barrier()
    dist.destroy_process_group()
