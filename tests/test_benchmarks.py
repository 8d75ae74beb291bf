"""The benchmarks run from end to end. Their timings are never asserted."""

import json
import statistics

import pytest
from tiny import needs
from training import ROOT, TEXTS, python

pytestmark = needs("5.27", "the benchmarks")


def test_cost(base_folder):
    cases = "train train_top_quarter generate own_loop mixed_adapters generate_batch sft_trainer dpo_trainer"
    cases = [*cases.split(), "grpo_trainer", "load", "export"]
    output = python("-m", "benchmarks.cost", "--model", base_folder, "--rounds", 2, "--cases", *cases, cwd=ROOT).stdout
    assert all(f"| {case} | llama_adapter |" in output for case in cases)


def test_learning(base_folder, tmp_path):
    rows = tmp_path / "rows.jsonl"
    rows.write_text("".join(json.dumps({"text": text, "category": "w5_w6"}) + "\n" for text in TEXTS * 130))
    files = ["--task", "banking77", "--data", rows, "--model", base_folder, "--output", tmp_path / "out"]
    small = ["--methods", "v2", "lora_r16", "--steps", 10, "--seeds", 0, 1, "--rates", 2e-4, 4e-3]
    table = python("-m", "benchmarks.learning", *files, *small, cwd=ROOT).stdout
    runs = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    for method in ("v2", "lora_r16"):
        low, high = (
            [run["test"] for run in runs if (run["method"], run["rate"]) == (method, rate)] for rate in (2e-4, 4e-3)
        )
        assert max(high) < min(low)
        assert f"| 0.004 | 2 | {statistics.fmean(high):.3f} ± {statistics.stdev(high):.3f} |" in table
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("task", "source", "question", "answer"),
    [
        (
            "wordnet",
            '  1 licence\n0017 03 n 01 sea_dog 0 000 | a sailor; "an old one"\n',
            "Define sea dog.",
            "a sailor",
        ),
        ("cmudict", "'bout B AW1 T\nabbe AE1 B EY2 # name\n", "Pronounce abbe.", "AE1 B EY2"),
        (
            "docstrings",
            'def one():\n    """Gives\n    one.\n\n    Always."""\n    return 1\n',
            "What does this do?\ndef one():\n    return 1",
            "Gives one.",
        ),
    ],
)
def test_make_rows(tmp_path, task, source, question, answer):
    (file := tmp_path / "source.py").write_text(source)
    python("-m", "benchmarks.make_rows", task, tmp_path if task == "docstrings" else file, tmp_path / "rows", cwd=ROOT)
    assert json.loads((tmp_path / "rows").read_text()) == {"question": question, "answer": answer}
