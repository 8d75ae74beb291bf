"""The benchmarks run from end to end. Their timings are never asserted."""

import json

from tiny import needs
from training import ROOT, TEXTS, python

pytestmark = needs("5.27", "the benchmarks")


def test_cost():
    cases = ["train", "train_checkpointed", "decode"]
    output = python("-m", "benchmarks.cost", "--width", 64, "--rounds", 2, "--cases", *cases, cwd=ROOT).stdout
    assert all(f"| {case} | {method} |" in output for case in cases for method in ("floor", "stock", "lora", "ours"))


def test_learning(base_folder, tmp_path):
    rows = tmp_path / "rows.jsonl"
    rows.write_text("".join(json.dumps({"question": text, "answer": "w5 w6"}) + "\n" for text in TEXTS))
    files = ["--data", rows, "--model", base_folder, "--output", tmp_path / "out"]
    small = ["--test_rows", 2, "--validation_rows", 2, "--steps", 20, "--seeds", 0, "--rates", 1e-4, 1e-2]
    python("-m", "benchmarks.learning", *files, *small, cwd=ROOT)
    runs = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    losses = {(run["method"], run["rate"]): run["test"] for run in runs}
    assert all(losses[method, 1e-2] < losses[method, 1e-4] for method in ("llama_adapter", "lora"))
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")
