"""Trains a LLaMA-Adapter on a Japanese Mistral-7B in 8-bit, with the plain Trainer.

python examples/mistral_llama_adapter.py
python examples/mistral_llama_adapter.py --model_name_or_path MODEL --dataset_name my.jsonl --load_in_8bit False
"""

import os
import sys
from dataclasses import dataclass

import torch
from data_loading import DataError, load_columns
from peft import AdaptionPromptConfig, get_peft_model, prepare_model_for_kbit_training
from text import answer, side_by_side, tokenize_pairs
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    BitsAndBytesConfig,
    DataCollatorForSeq2Seq,
    HfArgumentParser,
    Trainer,
    TrainingArguments,
    set_seed,
)

import trl_gqa_adapter.auto  # noqa: F401

PROMPT = (
    "以下は、タスクを説明する指示と、文脈のある入力の組み合わせです。要求を適切に満たす応答を書きなさい。"
    "\n\n### 指示: \n{input}\n\n### 応答: \n"
)


@dataclass
class ScriptArguments:
    model_name_or_path: str = "stabilityai/japanese-stablelm-instruct-gamma-7b"
    dataset_name: str = "saldra/sakura_japanese_dataset"
    prompt_column: str = "input"
    completion_column: str = "output"
    load_in_8bit: bool = True
    adapter_layers: int = 30
    adapter_len: int = 10
    max_length: int = 512
    shown_answers: int = 3
    max_new_tokens: int = 128


def parse_arguments() -> tuple[ScriptArguments, TrainingArguments]:
    parser = HfArgumentParser((ScriptArguments, TrainingArguments))
    has_gpu = torch.cuda.is_available()
    parser.set_defaults(
        output_dir="outputs/mistral_llama_adapter",
        per_device_train_batch_size=4,
        gradient_accumulation_steps=8,
        num_train_epochs=6,
        learning_rate=1e-3,
        seed=42,
        save_strategy="epoch",
        fp16=has_gpu and "--bf16" not in sys.argv,
        use_cpu=not has_gpu,
        ddp_find_unused_parameters=False,
        logging_steps=10,
        report_to="none",
    )
    return parser.parse_args_into_dataclasses()


def main() -> None:
    script, args = parse_arguments()
    try:
        rows = load_columns(script.dataset_name, [script.prompt_column, script.completion_column])
        tokenizer = AutoTokenizer.from_pretrained(script.model_name_or_path)
        prompts = [PROMPT.format(input=question) for question in rows[script.prompt_column]]
        train_rows = tokenize_pairs(tokenizer, prompts, rows[script.completion_column], script.max_length)
    except DataError as error:
        sys.exit(f"error: {error}")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token

    set_seed(args.seed)
    model = AutoModelForCausalLM.from_pretrained(
        script.model_name_or_path,
        dtype=torch.float16 if args.fp16 else torch.bfloat16 if args.bf16 else torch.float32,
        quantization_config=BitsAndBytesConfig(load_in_8bit=True) if script.load_in_8bit else None,
        device_map={"": "cpu" if args.use_cpu else int(os.environ.get("LOCAL_RANK", 0))},
    )
    if script.load_in_8bit:
        model = prepare_model_for_kbit_training(model)
    shape = {"adapter_len": script.adapter_len, "adapter_layers": script.adapter_layers}
    model = get_peft_model(model, AdaptionPromptConfig(**shape, task_type="CAUSAL_LM"))
    model.print_trainable_parameters()

    trainer = Trainer(model, args, data_collator=DataCollatorForSeq2Seq(tokenizer), train_dataset=train_rows)
    trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
    trainer.save_model()

    for question, prompt in zip(rows[: script.shown_answers][script.prompt_column], prompts, strict=False):
        with model.disable_adapter():
            original = answer(model, tokenizer, prompt, script.max_new_tokens)
        tuned = answer(model, tokenizer, prompt, script.max_new_tokens)
        print(f"\n{question}", side_by_side("original", "tuned"), side_by_side(original, tuned), sep="\n")
    trainer.accelerator.wait_for_everyone()
    trainer.accelerator.end_training()


if __name__ == "__main__":
    main()
