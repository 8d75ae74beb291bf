"""Starts a server on this machine's loopback address, and asks it with the real OpenAI client."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager

LOOPBACK = "127.0.0.1"


def free_port():
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        return probe.getsockname()[1]


@contextmanager
def running(*arguments, environment):
    command = [sys.executable, *map(str, arguments)]
    server = subprocess.Popen(command, env={**os.environ, **environment}, start_new_session=True)
    try:
        yield server
    finally:
        if server.poll() is None:
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def wait_for(server, port):
    for _ in range(600):
        assert server.poll() is None, "the server has stopped"
        with socket.socket() as probe:
            if probe.connect_ex((LOOPBACK, port)) == 0:
                return
        time.sleep(0.5)
    raise TimeoutError("the server never listened")


def client_of(server, port):
    import openai

    wait_for(server, port)
    direct = openai.DefaultHttpxClient(trust_env=False)  # never through a proxy
    return openai.OpenAI(base_url=f"http://{LOOPBACK}:{port}/v1", api_key="none", http_client=direct)
