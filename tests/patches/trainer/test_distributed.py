"""Two real processes on loopback, against one."""

import peft
import pytest
import torch
from distributed_worker import FSDP2_ROWS, HAS_FSDP2, SPLIT_LENGTHS, sft_gradients, start
from tiny import assert_far, assert_near, gradients, needs, tiny_model
from training import ROOT, assert_same, snapshot, torchrun


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("distributed")
    torchrun(ROOT / "tests/support/distributed_worker.py", folder)
    return folder, [torch.load(folder / f"rank{rank}.pt") for rank in range(2)]


def reloaded_weights(folder):
    return snapshot(peft.PeftModel.from_pretrained(tiny_model(), str(folder), is_trainable=True))


def test_ddp_through_sft_trainer(run, tmp_path):
    folder, ranks = run
    _, expected = sft_gradients(tmp_path, rows_per_rank=8)
    for rank in ranks:
        assert_near(rank["ddp"]["gradients"], expected)
        assert_same(rank["ddp"]["weights"], reloaded_weights(folder / "ddp"))


def test_each_rank_draws_its_own_noise(run):
    first, second = (rank["noise"] for rank in run[1])
    assert_far(first, second)
    assert first.std().item() == pytest.approx(second.std().item(), rel=0.1)


@needs("4.57", "context parallelism")
def test_context_parallelism_keeps_each_whole_examples_noise(run):
    for noise, lengths in (rank["context parallel"] for rank in run[1]):
        assert noise.shape[1] == 8 and not noise[lengths == 0].any()
        sizes = noise.abs().amax(-1)[lengths > 0] / (5 / (lengths[lengths > 0] * 64) ** 0.5)
        assert sizes.min() > 0.9 and sizes.max() < 1.001


def test_sequence_parallelism_finds_each_whole_examples_length(run):
    assert torch.equal(torch.cat([rank["sequence parallel"] for rank in run[1]], -1), SPLIT_LENGTHS)


@pytest.mark.skipif(not HAS_FSDP2, reason="this torch has no FSDP2")
def test_fsdp2_with_fp32_adapters_in_a_bf16_model(run):
    folder, ranks = run
    # One row at a time and all in bf16, as each rank works, so that rounding cannot hide a fault.
    alone = start(torch.bfloat16).bfloat16()
    first, second = (gradients(alone, input_ids=row, labels=row) for row in FSDP2_ROWS[:, None])
    expected = {name: (first[name].float() + second[name].float()) / 2 for name in first}
    for rank in ranks:
        assert_near(rank["fsdp2"]["gradients"], expected, 1e-3)
        assert_same(rank["fsdp2"]["weights"], reloaded_weights(folder / "fsdp2/rank0"))
