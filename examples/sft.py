"""Fine-tunes a model with LLaMA-Adapter V2 and NEFTune. With no arguments: SmolLM2-135M on a small instruction set.

python examples/sft.py
python examples/sft.py --model_name_or_path HuggingFaceTB/SmolLM2-135M-Instruct --dataset_name chats.jsonl
python examples/sft.py --dataset_name my.csv --prompt_column question --completion_column answer --max_steps 100
"""

import sys
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from data_loading import DataError, load_rows, reporting_on
from datasets import Dataset
from peft import PeftModel
from sft_rows import Columns, give_chat_template, opening, training_rows
from text import answer
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel, set_seed
from trl import ModelConfig, SFTConfig, SFTTrainer, TrlParser, get_peft_config, get_quantization_config

import trl_gqa_adapter.auto  # noqa: F401
from trl_gqa_adapter import AdapterError, NEFTuneCallback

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
    held_out_rows: int = field(default=64, metadata={"help": "At most this many rows, and a fifth of all of them."})
    adapter_len: int | None = field(default=None, metadata={"help": "Short for --gqa_adapter_len."})
    adapter_layers: int | None = field(default=None, metadata={"help": "Short for --gqa_adapter_layers."})


def parse_arguments() -> tuple[ScriptArguments, Columns, SFTConfig, ModelConfig]:
    parser = TrlParser((ScriptArguments, Columns, SFTConfig, ModelConfig))
    has_gpu = torch.cuda.is_available()
    parser.set_defaults(
        model_name_or_path="HuggingFaceTB/SmolLM2-135M",
        gqa_adapter="llama_adapter_v2",
        output_dir="outputs/sft",
        learning_rate=1e-3,
        per_device_train_batch_size=4,
        num_train_epochs=1,  # in three, V2 learns a small set by heart
        logging_steps=5,
        gradient_checkpointing=has_gpu,
        bf16=has_gpu and torch.cuda.is_bf16_supported() and "--fp16" not in sys.argv,
        use_cpu=not has_gpu and not torch.backends.mps.is_available(),
        disable_tqdm=False,
        report_to="none",
    )
    script, columns, args, model = parser.parse_args_and_config()
    for size in ("adapter_len", "adapter_layers"):
        if getattr(script, size) is not None:
            setattr(model, f"gqa_{size}", getattr(script, size))
    if args.dataset_text_field != "text":
        columns.text_column, args.dataset_text_field = args.dataset_text_field, "text"
    return script, columns, args, model


def load_data(script: ScriptArguments, columns: Columns, seed: int) -> tuple[Dataset, Dataset]:
    def load_split(split: str) -> Dataset:
        return Dataset.from_list(training_rows(load_rows(script.dataset_name, script.dataset_config, split), columns))

    with reporting_on(script.dataset_name):
        rows = load_split(script.dataset_train_split)
        if len(rows) < 2 or script.held_out_rows < 1:
            raise ValueError("at least one row must be held out, and one left to train on.")
        if script.dataset_test_split:
            held_out = load_split(script.dataset_test_split)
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


def go_on(model: Any, tokenizer: Any, start: str | list[dict[str, Any]]) -> str:
    """The prompt as the model sees it, and the model's answer."""
    is_text = isinstance(start, str)
    prompt = start if is_text else tokenizer.apply_chat_template(start, add_generation_prompt=True, tokenize=False)
    return prompt + answer(model, tokenizer, prompt, max_new_tokens=32, add_special_tokens=is_text)


def show(title: str, trainer: SFTTrainer, starts: list[Any]) -> None:
    loss = trainer.evaluate()["eval_loss"]
    texts = [go_on(trainer.model, trainer.processing_class, start) for start in starts]
    if trainer.is_world_process_zero():
        print(f"\nHeld-out loss {title}: {loss:.3f}", *texts, sep="\n\n")


def plot_loss(history: list[dict[str, float]], file: Path) -> None:
    from matplotlib.figure import Figure

    panel = Figure(layout="constrained").add_subplot(xlabel="step", ylabel="loss")
    for key, style, label in (("loss", "-", "training"), ("eval_loss", "o", "held out")):
        logs = [log for log in history if key in log]
        panel.plot([log["step"] for log in logs], [log[key] for log in logs], style, label=label)
    panel.legend()
    panel.figure.savefig(file)


def main() -> None:
    try:
        script, columns, args, model_options = parse_arguments()
        train_rows, held_out = load_data(script, columns, args.seed)
        peft_config = get_peft_config(model_options)
    except (AdapterError, DataError) as error:
        sys.exit(f"error: {error}")

    set_seed(args.seed)
    tokenizer = AutoTokenizer.from_pretrained(model_options.model_name_or_path, revision=model_options.model_revision)
    if "text" not in train_rows.column_names and args.chat_template_path is None:
        give_chat_template(tokenizer)
    trainer = SFTTrainer(
        load_base(model_options, args.device),
        args=args,
        train_dataset=train_rows,
        eval_dataset=held_out,
        processing_class=tokenizer,
        peft_config=peft_config,
        callbacks=[NEFTuneCallback],
    )
    starts = [opening(row) for row in held_out.take(min(SHOWN_ANSWERS, len(held_out)))]
    show("before", trainer, starts)
    before = trainer.state.log_history[-1:]  # training starts the history afresh
    trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
    trainer.save_model()
    show("after", trainer, starts)

    if trainer.is_world_process_zero():
        if find_spec("matplotlib"):
            plot_loss(before + trainer.state.log_history, Path(args.output_dir, "loss.png"))
        model_options.model_name_or_path = trainer.model.peft_config["default"].base_model_name_or_path
        base, saved_tokenizer = load_base(model_options, args.device), AutoTokenizer.from_pretrained(args.output_dir)
        if base.config.get_text_config().vocab_size != (size := trainer.model.config.get_text_config().vocab_size):
            base.resize_token_embeddings(size)  # --chat_template_path can add tokens
        print(f"\nSaved the adapter in {args.output_dir}. Reloaded from there, it answers:")
        print(go_on(PeftModel.from_pretrained(base, args.output_dir).to(args.device), saved_tokenizer, starts[0]))
    trainer.accelerator.wait_for_everyone()
    trainer.accelerator.end_training()


if __name__ == "__main__":
    main()
