"""Trains LoRA with NEFTune on Alpaca-style rows, in 8-bit. Flags take hyphens or underscores.

python examples/llama_neftune_lora.py --base_model MODEL --data-path rows.json
torchrun --nproc_per_node 2 examples/llama_neftune_lora.py --base_model MODEL --data-path rows.json
"""

import os
import re
import sys
from dataclasses import dataclass

import torch
from alpaca_template import fill_template, load_template
from data_loading import DataError, load_columns
from peft import LoraConfig, get_peft_model, prepare_model_for_kbit_training
from text import tokenize_pairs
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    BitsAndBytesConfig,
    DataCollatorForSeq2Seq,
    HfArgumentParser,
    SchedulerType,
    Trainer,
    TrainingArguments,
    set_seed,
)
from transformers.hf_argparser import HfArg
from transformers.trainer_utils import get_last_checkpoint

from trl_gqa_adapter import NEFTuneCallback

WORLD_SIZE, LOCAL_RANK = int(os.environ.get("WORLD_SIZE", 1)), int(os.environ.get("LOCAL_RANK", 0))


@dataclass
class Arguments:
    base_model: str
    data_path: str = HfArg(help="a hub name, or a JSON, JSONL, CSV or Parquet file")
    output_dir: str = "outputs/llama_neftune_lora"
    batch_size: int = HfArg(default=16, help="the global batch, over all processes and accumulation steps")
    micro_batch_size: int = 1
    num_epochs: float = 1
    learning_rate: float = 4e-4
    cutoff_len: int = 4096
    val_set_size: int = 0
    lora_r: int = 16
    lora_alpha: float = 16
    lora_dropout: float = 0.05
    lora_target_modules: list[str] = HfArg(default_factory=lambda: ["[gate_proj, up_proj, down_proj]"])
    train_on_inputs: bool = False
    add_eos_token: bool = HfArg(default=False, help="also end rows that were cut; a whole answer always gets one")
    group_by_length: bool = False
    prompt_template_name: str = HfArg(default="alpaca", help="alpaca, alpaca_short, or a JSON file")
    lr_scheduler: SchedulerType = SchedulerType.COSINE.value
    warmup_steps: int = 100
    noise_alpha: float = 15
    resume_from_checkpoint: str | None = HfArg(default=None, help="a checkpoint folder, or True for the last one")
    load_in_8bit: bool = True


def parse_arguments() -> Arguments:
    parser = HfArgumentParser(Arguments, description=__doc__)
    (args,) = parser.parse_args_into_dataclasses()
    args.lora_target_modules = re.findall(r"[\w.-]+", " ".join(args.lora_target_modules))
    for name in ("batch_size", "micro_batch_size", "cutoff_len", "lora_r"):
        if getattr(args, name) < 1:
            parser.error(f"--{name} must be 1 or more")
    if args.batch_size % (args.micro_batch_size * WORLD_SIZE):
        parser.error(f"--batch_size must be a multiple of --micro_batch_size times the {WORLD_SIZE} process(es)")
    resume = args.resume_from_checkpoint or "False"
    if resume.lower() == "true" and os.path.isdir(args.output_dir):
        resume = get_last_checkpoint(args.output_dir) or args.output_dir
    args.resume_from_checkpoint = None if resume.lower() in ("false", "none") else resume
    if args.resume_from_checkpoint and not os.path.isfile(os.path.join(resume, "trainer_state.json")):
        parser.error(f"--resume_from_checkpoint: {resume} leads to no checkpoint-N folder")
    return args


def main() -> None:
    args = parse_arguments()
    try:
        noise = NEFTuneCallback(args.noise_alpha)
        template = load_template(args.prompt_template_name)
        rows = load_columns(args.data_path, ["instruction", "output"], optional=["input"])
        tokenizer = AutoTokenizer.from_pretrained(args.base_model)
        prompts = [fill_template(template, row) for row in rows]
        rows = tokenize_pairs(
            tokenizer, prompts, rows["output"], args.cutoff_len, args.train_on_inputs, args.add_eos_token
        )
        if not 0 <= args.val_set_size < len(rows):
            raise DataError(f"--val_set_size must be from 0 to {len(rows) - 1}, to leave a row to train on.")
    except ValueError as error:
        sys.exit(f"error: {error}")
    split = rows.train_test_split(args.val_set_size, seed=42) if args.val_set_size else {"train": rows, "test": None}
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token

    has_gpu = torch.cuda.is_available()
    training = TrainingArguments(
        args.output_dir,
        per_device_train_batch_size=args.micro_batch_size,
        per_device_eval_batch_size=args.micro_batch_size,
        gradient_accumulation_steps=args.batch_size // (args.micro_batch_size * WORLD_SIZE),
        num_train_epochs=args.num_epochs,
        learning_rate=args.learning_rate,
        lr_scheduler_type=args.lr_scheduler,
        warmup_steps=args.warmup_steps,
        weight_decay=0.0,
        train_sampling_strategy="group_by_length" if args.group_by_length else "random",
        eval_strategy="epoch" if args.val_set_size else "no",
        save_steps=200,
        logging_steps=1,
        fp16=has_gpu,
        use_cpu=not has_gpu,
        ddp_find_unused_parameters=False,
        report_to="none",
    )
    set_seed(training.seed)
    model = AutoModelForCausalLM.from_pretrained(
        args.base_model,
        dtype=torch.float16 if has_gpu else torch.float32,
        quantization_config=BitsAndBytesConfig(load_in_8bit=True) if args.load_in_8bit else None,
        # Alone, the layers spread over the GPUs. That also keeps DataParallel from multiplying the batch.
        device_map="cpu" if not has_gpu else {"": LOCAL_RANK} if WORLD_SIZE > 1 else "balanced",
    )
    if args.load_in_8bit:
        model = prepare_model_for_kbit_training(model)
    lora = {"r": args.lora_r, "lora_alpha": args.lora_alpha, "lora_dropout": args.lora_dropout}
    model = get_peft_model(model, LoraConfig(**lora, target_modules=args.lora_target_modules, task_type="CAUSAL_LM"))
    model.print_trainable_parameters()

    collator = DataCollatorForSeq2Seq(tokenizer)
    trainer = Trainer(model, training, collator, split["train"], split["test"], callbacks=[noise])
    trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
    trainer.save_model()
    trainer.accelerator.wait_for_everyone()
    trainer.accelerator.end_training()


if __name__ == "__main__":
    main()
