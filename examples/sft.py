"""Fine-tunes a model with a LLaMA-Adapter and NEFTune. With no arguments: SmolLM2-135M on a small instruction set.

python examples/sft.py
python examples/sft.py --dataset_name my.jsonl --prompt_column question --completion_column answer --max_steps 100
"""

import sys
from dataclasses import dataclass, field
from pathlib import Path

import torch
from data_loading import DataError, load_columns
from datasets import Dataset
from peft import PeftModel
from text import answer
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel, set_seed
from trl import ModelConfig, SFTConfig, SFTTrainer, TrlParser, get_quantization_config

import trl_gqa_adapter.auto  # noqa: F401
from trl_gqa_adapter import LlamaAdapterConfig, NEFTuneCallback

SHOWN_ANSWERS = 3


@dataclass
class ScriptArguments:
    dataset_name: str = field(
        default=str(Path(__file__).parent / "data" / "instructions.jsonl"),
        metadata={"help": "A hub name, or a JSON, JSONL, CSV or Parquet file."},
    )
    dataset_config: str | None = None
    dataset_train_split: str = "train"
    dataset_test_split: str | None = field(default=None, metadata={"help": "By default, training rows are held out."})
    prompt_column: str = "prompt"
    completion_column: str = "completion"
    held_out_rows: int = field(default=64, metadata={"help": "At most this many rows, and a fifth of all of them."})
    adapter_len: int = 10
    adapter_layers: int | None = field(default=None, metadata={"help": "By default, all but the lowest two."})


def parse_arguments() -> tuple[ScriptArguments, SFTConfig, ModelConfig]:
    parser = TrlParser((ScriptArguments, SFTConfig, ModelConfig))
    has_gpu = torch.cuda.is_available()
    parser.set_defaults(
        model_name_or_path="HuggingFaceTB/SmolLM2-135M",
        output_dir="outputs/sft",
        learning_rate=1e-3,
        per_device_train_batch_size=4,
        gradient_checkpointing=has_gpu,
        bf16=has_gpu and torch.cuda.is_bf16_supported() and "--fp16" not in sys.argv,
        use_cpu=not has_gpu and not torch.backends.mps.is_available(),
        disable_tqdm=False,
        report_to="none",
    )
    if any(argument.startswith("--lora") for argument in sys.argv):
        parser.error("this script trains a LLaMA-Adapter, so the --lora flags do not apply")
    return parser.parse_args_and_config()


def load_split(script: ScriptArguments, split: str) -> Dataset:
    columns = [script.prompt_column, script.completion_column]
    rows = load_columns(script.dataset_name, columns, config=script.dataset_config, split=split)
    prompts = [f"### Instruction:\n{text}\n### Response:" for text in rows[script.prompt_column]]
    return Dataset.from_dict({"prompt": prompts, "completion": [f" {text}" for text in rows[script.completion_column]]})


def load_data(script: ScriptArguments, seed: int) -> tuple[Dataset, Dataset]:
    rows = load_split(script, script.dataset_train_split)
    if len(rows) < 2 or script.held_out_rows < 1:
        raise DataError(f"{script.dataset_name}: at least one row must be held out, and one left to train on.")
    if script.dataset_test_split:
        held_out = load_split(script, script.dataset_test_split)
        return rows, held_out.select(range(min(script.held_out_rows, len(held_out))))
    split = rows.train_test_split(test_size=min(script.held_out_rows, len(rows) // 5 or 1), seed=seed)
    return split["train"], split["test"]


def load_base(options: ModelConfig, device: torch.device) -> PreTrainedModel:
    quantization = get_quantization_config(options)
    return AutoModelForCausalLM.from_pretrained(
        options.model_name_or_path,
        revision=options.model_revision,
        attn_implementation=options.attn_implementation,
        dtype=options.dtype or "float32",
        quantization_config=quantization,
        device_map={"": device} if quantization else None,
    )


def show(title: str, trainer: SFTTrainer, prompts: list[str]) -> None:
    loss = trainer.evaluate()["eval_loss"]
    answers = [answer(trainer.model, trainer.processing_class, prompt, max_new_tokens=32) for prompt in prompts]
    if trainer.is_world_process_zero():
        print(f"\nHeld-out loss {title}: {loss:.3f}")
        for prompt, text in zip(prompts, answers, strict=True):
            print(f"{prompt}{text}\n")


def main() -> None:
    script, args, model_options = parse_arguments()
    try:
        train_rows, held_out = load_data(script, args.seed)
    except DataError as error:
        sys.exit(f"error: {error}")

    set_seed(args.seed)
    trainer = SFTTrainer(
        load_base(model_options, args.device),
        args=args,
        train_dataset=train_rows,
        eval_dataset=held_out,
        processing_class=AutoTokenizer.from_pretrained(
            model_options.model_name_or_path, revision=model_options.model_revision
        ),
        peft_config=LlamaAdapterConfig(
            adapter_len=script.adapter_len, adapter_layers=script.adapter_layers, task_type="CAUSAL_LM"
        ),
        callbacks=[NEFTuneCallback],
    )
    prompts = held_out[:SHOWN_ANSWERS]["prompt"]
    show("before", trainer, prompts)
    trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
    trainer.save_model()
    show("after", trainer, prompts)

    if trainer.is_world_process_zero():
        reloaded = PeftModel.from_pretrained(load_base(model_options, args.device), args.output_dir).to(args.device)
        print(f"Saved the adapter in {args.output_dir}. Reloaded from there, it answers:")
        print(prompts[0] + answer(reloaded, trainer.processing_class, prompts[0], max_new_tokens=32))
    trainer.accelerator.wait_for_everyone()
    trainer.accelerator.end_training()


if __name__ == "__main__":
    main()
