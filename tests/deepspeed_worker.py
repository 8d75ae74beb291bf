"""One rank of the ZeRO-3 test. It drives the engine itself, since Trainer cannot start DeepSpeed on CPU ranks."""

import sys

import peft
import torch
import transformers
from tiny import IDS, trainable

import trl_gqa_adapter.auto  # noqa: F401
from trl_gqa_adapter import LlamaAdapterConfig

STEPS = 3
ZERO3 = {
    # Without the threshold, parameters as small as these would never be partitioned.
    "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0},
    "train_micro_batch_size_per_gpu": 1,
    "gradient_clipping": 0.0,
}


def start(base_folder):
    base = transformers.AutoModelForCausalLM.from_pretrained(base_folder)
    torch.manual_seed(0)
    model = peft.get_peft_model(base, LlamaAdapterConfig(adapter_layers=2, task_type="CAUSAL_LM")).train()
    return model, torch.optim.AdamW(trainable(model).values(), lr=1e-3)


if __name__ == "__main__":
    import deepspeed

    deepspeed.init_distributed("gloo")
    partition_on_load = transformers.integrations.HfDeepSpeedConfig(ZERO3)
    model, optimizer = start(sys.argv[1])
    assert model.get_input_embeddings().weight.numel() == 0
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=ZERO3)
    assert all(parameter.numel() == 0 for parameter in trainable(model).values())
    ids = IDS[torch.distributed.get_rank()][None]
    for _ in range(STEPS):
        engine.backward(engine(input_ids=ids, labels=ids).loss)
        engine.step()
    gathered = engine._zero3_consolidated_16bit_state_dict(exclude_frozen_parameters=True)  # as Trainer.save_model does
    if torch.distributed.get_rank() == 0:
        model.save_pretrained(sys.argv[2], state_dict=gathered)
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
