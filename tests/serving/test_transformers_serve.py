"""`transformers serve` and `transformers chat` on an exported model, under `run`."""

from importlib.util import find_spec

import pytest
import torch
from servers import LOOPBACK, client_of, free_port, running
from tiny import generate, needs, since, tiny_model, trained_adapter, v2_config
from training import python, word_tokenizer

from trl_gqa_adapter import export

pytestmark = [needs("4.57", "export"), pytest.mark.skipif(not find_spec("openai"), reason="openai is not installed")]

TRANSFORMERS = ("-m", "trl_gqa_adapter", "run", "transformers")
DIRECT = {"NO_PROXY": LOOPBACK, "HF_HUB_DISABLE_UPDATE_CHECK": "1"}
OFFLINE = {**DIRECT, "HF_HUB_OFFLINE": "1"}  # not for the chat client, which would then refuse our server too


@pytest.mark.parametrize(
    "is_continuous", [False, pytest.param(True, marks=needs("5.0", "continuous batching on a CPU"))]
)
def test_serve_and_chat(tmp_path, is_continuous):
    model, tokenizer = trained_adapter(tiny_model(eos_token_id=None), v2_config()), word_tokenizer()
    tokenizer.chat_template = "{{ messages[-1].content }} w9"
    export(model, folder := str(tmp_path / "model"), tokenizer=tokenizer)
    expected = tokenizer.decode(generate(model, torch.tensor([[5, 6, 9]]), 4)[0, 3:]).split()

    port = free_port()
    address = ["--host", LOOPBACK, "--port", port]
    flags = ["--device", "cpu", "--dtype", "float32", *["--continuous-batching"] * is_continuous]
    flags += ["--cb-num-blocks", 8, "--cb-max-batch-tokens", 32] if since("5.0") else []
    with running(*TRANSFORMERS, "serve", *address, *flags, environment=OFFLINE) as server:
        request = {"messages": [{"role": "user", "content": "w5 w6"}], "max_tokens": 4, "temperature": 0}
        chunks = client_of(server, port).chat.completions.create(model=folder, stream=True, **request)
        answer = "".join(chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices)
        assert answer.replace(" ", "") == "".join(expected)

        where = [folder, f"http://{LOOPBACK}:{port}/v1"] if since("5.0") else [f"http://{LOOPBACK}:{port}"]
        where += ["do_sample=False", "max_new_tokens=4"] + ([] if since("5.0") else ["--model_name_or_path", folder])
        chat = python(
            *TRANSFORMERS, "chat", *where, typed="w5 w6\nn\n!exit\n", cwd=tmp_path, environment=DIRECT, check=False
        )
    assert "".join(expected) in chat.stdout.replace(" ", ""), chat.stdout + chat.stderr
