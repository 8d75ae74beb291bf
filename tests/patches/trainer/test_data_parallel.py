"""DataParallel's replicas have the model's hooks, but are other objects, and hold no parameters."""

import pytest
import torch
import transformers
from tiny import (
    IDS,
    VOCAB,
    assert_near,
    enable_checkpointing,
    gradients,
    prompt_config,
    trainable,
    trained_adapter,
    v2_config,
)

from trl_gqa_adapter.neftune.noise import EmbeddingNoise


def replica_of(module):
    """As torch makes one, which it does only for a GPU. tests/gpu has the real thing."""
    replica = module._replicate_for_data_parallel()
    for name, child in module._modules.items():
        replica._modules[name] = None if child is None else replica_of(child)
    for name, parameter in module._parameters.items():
        setattr(replica, name, None if parameter is None else parameter.clone())
    return replica


@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("make_config", [prompt_config, v2_config])
def test_a_replica_gives_the_models_gradients(base, make_config, reentrant):
    model = trained_adapter(base, make_config()).train()
    if reentrant is not None:
        enable_checkpointing(model, reentrant)
    expected = gradients(model)
    model.zero_grad()
    replica_of(model)(input_ids=IDS, labels=IDS).loss.backward()
    assert_near({name: parameter.grad for name, parameter in trainable(model).items()}, expected)


def test_a_replicas_decoder_gets_the_same_noise():
    sizes = {"vocab_size": VOCAB, "d_model": 64, "d_ff": 8, "num_layers": 1}
    config = transformers.T5Config(**sizes, dropout_rate=0.0, decoder_start_token_id=0)
    model = transformers.T5ForConditionalGeneration(config).train()
    labels = IDS.masked_fill(torch.arange(12) > torch.tensor([[3], [11]]), -100)
    noise, found = EmbeddingNoise(model, 5.0, "example", lambda: True), []
    for each in (model, replica_of(model)):
        noise.reseed(0, 0, 0)
        found.append(each(input_ids=IDS, labels=labels, output_hidden_states=True).decoder_hidden_states[0])
    assert torch.equal(*found)
