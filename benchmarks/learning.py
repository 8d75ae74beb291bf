"""How fast LlamaAdapterConfig, a plain adaption prompt and LoRA learn, at each learning rate.

    python -m benchmarks.learning --data openai/gsm8k --data_config main --output learning

Each finished run is appended to OUTPUT.jsonl and is not run again, so the command can be stopped and restarted.
"""

import argparse
import copy
import itertools
import json
import random
import sys
from pathlib import Path
from typing import Any

import peft
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import trl_gqa_adapter
from benchmarks.learning_report import draw_curves, print_table
from examples.data_loading import DataError, load_columns

Example = tuple[list[int], list[int]]  # the question's tokens and the answer's
METHODS = ("llama_adapter", "adaption_prompt", "lora")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", required=True, help="a hub name, or a JSON, JSONL, CSV or Parquet file")
    parser.add_argument("--data_config")
    parser.add_argument("--prompt_column", default="question")
    parser.add_argument("--completion_column", default="answer")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=["llama_adapter", "lora"])
    parser.add_argument("--rates", nargs="+", type=float, default=[1e-4, 2e-4, 1e-3, 1.5e-3, 2e-3, 5e-3, 1e-2])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--batch_size", type=int, default=2)
    parser.add_argument("--max_length", type=int, default=136, help="longer rows are left out")
    parser.add_argument("--test_rows", type=int, default=200)
    parser.add_argument("--validation_rows", type=int, default=32)
    parser.add_argument("--lora_rank", type=int, default=3)
    parser.add_argument("--output", default="learning", help="writes OUTPUT.jsonl and OUTPUT.png")
    return parser.parse_args()


def load_splits(args: argparse.Namespace) -> dict[str, list[Example]]:
    rows = load_columns(args.data, [args.prompt_column, args.completion_column], config=args.data_config)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    questions = tokenizer(["Question: " + text + "\nAnswer:" for text in rows[args.prompt_column]]).input_ids
    answers = tokenizer([" " + text for text in rows[args.completion_column]], add_special_tokens=False).input_ids
    examples = [(q, [*a, tokenizer.eos_token_id]) for q, a in zip(questions, answers, strict=True)]
    examples = [(q, a) for q, a in examples if len(q) + len(a) <= args.max_length]
    random.Random(0).shuffle(examples)
    held_out = args.test_rows + args.validation_rows
    if len(examples) < held_out + args.batch_size:
        raise DataError(f"{args.data}: {len(examples)} rows fit --max_length, and {held_out} are to be held out.")
    return {
        "test": examples[: args.test_rows],
        "validation": examples[args.test_rows : held_out],
        "train": examples[held_out:],
    }


def answer_losses(model: Any, examples: list[Example]) -> torch.Tensor:
    """The loss of each answer token. The examples share one row, so that no work goes into padding."""
    ids = torch.tensor([token for q, a in examples for token in q + a], device=model.device)
    positions = torch.cat([torch.arange(len(q + a)) for q, a in examples]).to(model.device)
    is_answer = torch.tensor([i >= len(q) for q, a in examples for i in range(len(q + a))], device=model.device)
    targets = is_answer.nonzero()[:, 0]
    output = model(input_ids=ids[None], position_ids=positions[None], logits_to_keep=targets - 1, use_cache=False)
    return torch.nn.functional.cross_entropy(output.logits[0], ids[targets], reduction="none")


@torch.no_grad()
def held_out_loss(model: Any, examples: list[Example]) -> float:
    model.eval()
    return torch.cat([answer_losses(model, examples[i : i + 3]) for i in range(0, len(examples), 3)]).mean().item()


def train(model: Any, examples: list[Example], rate: float, seed: int, steps: int, batch_size: int) -> list[float]:
    """Trainer's default recipe: AdamW, no weight decay, linear decay, gradients clipped at 1."""
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, lr=rate, weight_decay=0.0)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / steps)
    stream = itertools.cycle(random.Random(seed).sample(examples, len(examples)))
    losses = []
    model.train()
    for _ in range(steps):
        loss = answer_losses(model, list(itertools.islice(stream, batch_size))).mean()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        losses.append(round(loss.item(), 4))
    return losses


def method_config(method: str, depth: int, lora_rank: int) -> Any:
    if method == "lora":
        return peft.LoraConfig(r=lora_rank, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    if method == "adaption_prompt":
        return peft.AdaptionPromptConfig(adapter_len=10, adapter_layers=depth - 2, task_type="CAUSAL_LM")
    return trl_gqa_adapter.LlamaAdapterConfig(task_type="CAUSAL_LM")


def main() -> None:
    args = parse_arguments()
    trl_gqa_adapter.patch()
    try:
        splits = load_splits(args)
    except DataError as error:
        sys.exit(f"error: {error}")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    base: Any = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32, device_map=device)
    setting = {k: v for k, v in vars(args).items() if k not in ("methods", "rates", "seeds", "output")}
    setting["version"] = trl_gqa_adapter.__version__  # another release may have other defaults
    log = Path(args.output + ".jsonl")
    log.parent.mkdir(parents=True, exist_ok=True)
    log.touch()

    def finished() -> list[dict[str, Any]]:
        runs = [json.loads(line) for line in log.read_text(encoding="utf-8").splitlines()]
        return [run for run in runs if run["setting"] == setting]

    for seed, rate, method in itertools.product(args.seeds, args.rates, args.methods):
        run = {"method": method, "rate": rate, "seed": seed}
        if any(run.items() <= earlier.items() for earlier in finished()):
            continue
        torch.manual_seed(seed)
        config = method_config(method, base.config.num_hidden_layers, args.lora_rank)
        model = peft.get_peft_model(copy.deepcopy(base), config)
        curve = train(model, splits["train"], rate, seed, args.steps, args.batch_size)
        run |= {name: held_out_loss(model, splits[name]) for name in ("validation", "test")}
        run["parameters"] = model.get_nb_trainable_parameters()[0]
        print(run, flush=True)
        with log.open("a", encoding="utf-8") as file:
            print(json.dumps({**run, "curve": curve, "setting": setting}), file=file)

    print(f"The base model's test loss is {held_out_loss(base, splits['test']):.3f}.")
    print_table(finished())
    draw_curves(finished(), args.output + ".png")


if __name__ == "__main__":
    main()
