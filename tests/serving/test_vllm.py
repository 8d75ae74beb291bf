"""Exported models under vLLM, against transformers. Run them with `tox run -e vllm`."""

import json
import shutil
from importlib.util import find_spec

import pytest
import torch
from servers import LOOPBACK, client_of, free_port, running
from tiny import logits, pretend_trained, tiny_model, tokens, trained_adapter, v2_config
from training import ROOT, python, word_tokenizer

from trl_gqa_adapter import export
from trl_gqa_adapter.models.families import VLLM_TYPES

pytestmark = pytest.mark.skipif(not find_spec("vllm"), reason="needs vLLM: tox run -e vllm")

# By default vLLM reports its use, and finds its own address by probing an outside one.
ENVIRONMENT = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": LOOPBACK, "GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}
ENVIRONMENT |= {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
ENVIRONMENT["VLLM_ALLOW_INSECURE_SERIALIZATION"] = "1"  # for the worker's question to its own engine
OPTIONS = {"dtype": "float32", "max_model_len": 128, "enforce_eager": True, "block_size": 32, "max_num_seqs": 4}
OPTIONS |= {"enable_chunked_prefill": True, "max_num_batched_tokens": 24, "enable_prefix_caching": True}
SHAPE = {"hidden_size": 256, "num_attention_heads": 4, "head_dim": 64, "intermediate_size": 64}
EXTRAS = {"gemma2": {"attn_logit_softcapping": 2.0}, "mistral": {"sliding_window": None}}
PROMPTS = [tokens(length, seed=length).tolist() for length in (1, 7, 70, 41, 30)]


def exported(folder, model_type="llama", **config):
    base = tiny_model(model_type, backend="eager", **SHAPE, **EXTRAS.get(model_type, {}))
    for name, parameter in base.named_parameters():  # or at this width, one entry would win every softmax
        parameter.data /= 2 if "proj" in name else 1
    model = trained_adapter(base, v2_config(**config))
    export(model, folder / "model", tokenizer=word_tokenizer())
    return model, str(folder / "model")


def serve(folder, model, before=None, environment=None, check=True, update=None, **options):
    job = folder / "job.json"
    job.write_text(
        json.dumps(
            {"options": {"model": model, **OPTIONS, **options}, "prompts": PROMPTS, "before": before, "update": update}
        )
    )
    environment = {**ENVIRONMENT, "VLLM_CACHE_ROOT": str(folder / "cache"), **(environment or {})}
    result = python(ROOT / "tests/support/vllm_worker.py", job, environment=environment, check=check)
    return json.loads(job.read_text()) if check else result


def assert_answers_as(model, served):
    for answers in served["rounds"]:
        for prompt, answer in zip(PROMPTS, answers, strict=True):
            scores = logits(model, torch.tensor([prompt + answer["tokens"][:-1]]))[0, -6:].log_softmax(-1)
            assert answer["tokens"] == scores.argmax(-1).tolist()
            assert answer["logprobs"] == pytest.approx(scores.amax(-1).tolist(), abs=2e-3)
    assert any(answer["cached"] for answer in served["rounds"][1])


@pytest.mark.parametrize("model_type", sorted(VLLM_TYPES))
def test_tokens_and_log_probabilities(tmp_path, model_type):
    model, folder = exported(tmp_path, model_type, gate="per_head" if model_type.startswith("qwen") else "scalar")
    served = serve(tmp_path, folder)
    assert_answers_as(model, served)
    assert not {"peft", "trl"} & set(served["packages"])


def test_compiled_and_then_from_the_compile_cache(tmp_path):
    for layers in (2, 2, 3):  # the last must not be given the graph of the others
        model, folder = exported(tmp_path, adapter_layers=layers)
        assert_answers_as(model, serve(tmp_path, folder, enforce_eager=False))
        shutil.rmtree(folder)


def test_tensor_parallelism(tmp_path):
    model, folder = exported(tmp_path, gate="per_head")
    assert_answers_as(model, serve(tmp_path, folder, tensor_parallel_size=2))


@pytest.mark.parametrize("model_type", ["gemma", "phi3", "qwen2"])
def test_the_transformers_backend(tmp_path, model_type):
    """In vLLM 0.36, these types have no other."""
    model, folder = exported(tmp_path, model_type)
    assert_answers_as(model, serve(tmp_path, folder, model_impl="transformers"))


def test_another_model_is_left_alone(tmp_path):
    model, folder = exported(tmp_path, adapter_layers=0)
    served = serve(tmp_path, folder)
    assert_answers_as(model, served)
    assert set(served["packages"]) <= {"torch", "vllm"}


@pytest.mark.parametrize("before", [None, "trl_gqa_adapter.auto"])
def test_without_the_plugin_it_is_refused(tmp_path, before):
    result = serve(tmp_path, exported(tmp_path)[1], before, {"VLLM_PLUGINS": ""}, check=False)
    cause = "named 'trl_gqa_adapter'" if before else "needs_trl_gqa_adapter"
    assert result.returncode and cause in result.stdout + result.stderr


def test_a_layout_that_we_do_not_serve_is_refused(tmp_path):
    result = serve(tmp_path, exported(tmp_path, "granite")[1], check=False)
    assert result.returncode and "Unsupported model type 'granite'" in result.stdout + result.stderr


@pytest.mark.parametrize("load_format", ["dummy", "tensorizer"])
def test_a_load_format_that_cannot_bring_the_prompts_is_refused(tmp_path, load_format):
    result = serve(tmp_path, exported(tmp_path)[1], load_format=load_format, check=False)
    assert result.returncode and f"load format '{load_format}' cannot bring" in result.stdout + result.stderr


def test_a_prompt_that_never_arrives_is_an_error(tmp_path):
    folder = exported(tmp_path)[1]
    (tmp_path / "model/prompts.safetensors").unlink()
    result = serve(tmp_path, folder, check=False)
    assert result.returncode and "prompts.safetensors is missing" in result.stdout + result.stderr


@pytest.mark.parametrize("way", ["reload", "one_by_one"])
def test_new_weights_go_into_the_prompts_own_storage(tmp_path, way):
    model, first = exported(tmp_path)
    export(pretend_trained(model), tmp_path / "second", tokenizer=word_tokenizer())
    served = serve(tmp_path, first, update=[way, str(tmp_path / "second")])
    assert served["kept_storage"]
    assert_answers_as(model, served)


def test_the_openai_client(tmp_path):
    (model, folder), port = exported(tmp_path), free_port()
    flags = ["--host", LOOPBACK, "--port", port, "--enforce-eager", "--dtype", "float32", "--max-model-len", 128]
    with running("-m", "vllm.entrypoints.cli.main", "serve", folder, *flags, environment=ENVIRONMENT) as server:
        request = {"prompt": "w5 w6 w7", "max_tokens": 1, "temperature": 0, "logprobs": 0}
        (answer,) = client_of(server, port).completions.create(model=folder, **request).choices
    ids = torch.tensor([[5, 6, 7]])
    scores = logits(model, ids)[0, -1].log_softmax(-1)
    assert answer.text.strip() == f"w{scores.argmax()}"
    assert answer.logprobs.token_logprobs == pytest.approx([scores.max().item()], abs=2e-3)


def test_our_requirements_move_none_of_vllms():
    complaints = python("-m", "pip", "check", check=False).stdout.splitlines()
    assert complaints and [line for line in complaints if "but you have" in line] == []
