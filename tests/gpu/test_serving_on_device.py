"""What a GPU could break in decoding and exporting."""

import peft
import pytest
import torch
import transformers
from device_checks import CONFIGS, TOLERANCES, adapted, each_config, oracle
from tiny import IDS, assert_far, assert_near, generate, logits, needs, needs_gpu, pretend_trained, since, v2_config
from training import word_tokenizer

import trl_gqa_adapter

pytestmark = needs("4.57", "the GPU checks")


def assert_decodes_as_one_pass(model, ids, **options):
    result = generate(model, ids, do_sample=False, output_logits=True, return_dict_in_generate=True, **options)
    expected = logits(model, result.sequences[:, :-1])[:, -5:]
    assert_near(torch.stack(result.logits, 1), expected, TOLERANCES[model.dtype])


@each_config
def test_compiled_decoding_with_a_static_cache(load, device, method):
    """On a GPU, this records CUDA graphs and replays them, also after the adapter has changed."""
    torch.compiler.reset()
    model, ids = adapted(load(), method), IDS.to(device)
    settings = transformers.CompileConfig(fullgraph=True, **({} if device.type == "cuda" else {"backend": "eager"}))
    settings._compile_all_devices = True
    if device.type == "cpu":
        settings.mode = None
    for _ in range(2):
        assert_decodes_as_one_pass(pretend_trained(model), ids, cache_implementation="static", compile_config=settings)
    assert hasattr(model.get_base_model(), "_compiled_call")


@needs_gpu
@each_config
@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("rows", [1, 2])
def test_decoding(load, device, method, dtype, rows):
    assert_decodes_as_one_pass(adapted(load(dtype=dtype), method), IDS[:rows].to(device))


@needs_gpu
@each_config
@pytest.mark.parametrize("has_graphs", [False, pytest.param(True, marks=needs("5.27", "this use of CUDA graphs"))])
def test_continuous_batching(load, device, method, has_graphs):
    model, sizes = adapted(load(), method), {"num_blocks": 8, "max_batch_tokens": 32}
    settings = transformers.GenerationConfig(max_new_tokens=5, do_sample=False, eos_token_id=-1)
    options = {}
    if since("5.27"):
        options["continuous_batching_config"] = transformers.ContinuousBatchingConfig(
            **sizes, use_cuda_graph=has_graphs
        )
    else:
        vars(settings).update(sizes)
    for _ in range(2):
        ids = IDS.to(device)
        for _ in range(5):
            ids = torch.cat([ids, logits(model, ids)[:, -1:].argmax(-1)], 1)
        backend = model.config._attn_implementation
        results = model.generate_batch(IDS.tolist(), settings, **options)
        assert [results[key].generated_tokens[:5] for key in sorted(results)] == ids[:, -5:].tolist()
        pretend_trained(model).set_attn_implementation(backend)


@needs_gpu
@each_config
def test_a_mixed_batch(load, device, method):
    model, ids = adapted(load(), method), IDS.to(device)
    model.add_adapter("other", CONFIGS[method]())
    mixed = logits(pretend_trained(model, "other").eval(), ids, adapter_names=["default", "other"])
    for row, name in enumerate(["default", "other"]):
        model.set_adapter(name)
        assert_near(mixed[row], logits(model, ids)[row], TOLERANCES[torch.float32])
        assert_far(mixed[1 - row], logits(model, ids)[1 - row])


@needs_gpu
@each_config
def test_an_export(base, load, device, tmp_path, method):
    torch.compiler.reset()
    model, ids = adapted(load(), method), IDS.to(device)
    word_tokenizer().save_pretrained(model.name_or_path)
    trl_gqa_adapter.export(model, tmp_path / "out")
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out", device_map={"": device})
    assert_near(logits(exported, ids).cpu(), oracle(base, model)[0], TOLERANCES[torch.float32])
    for options in ({}, {"cache_implementation": "static"}):
        assert_decodes_as_one_pass(exported, ids, **options)


@needs_gpu
def test_a_merge(base, load, device):
    model = pretend_trained(peft.get_peft_model(load(), v2_config(adapter_layers=0)))
    expected = oracle(base, model)[0]
    assert_near(logits(model.merge_and_unload(), IDS.to(device)).cpu(), expected, TOLERANCES[torch.float32])
