"""Runs conda-forge's llama.cpp and Ollama on an export."""

import functools
import json
import os
import socket
import subprocess
import time
import urllib.error
import urllib.request
from contextlib import contextmanager

import numpy as np
from support.toolchain import require_fetched, run

_LOOPBACK = "127.0.0.1"

# Shapes that llama.cpp can compute.
FOR_LLAMA_CPP = {
    "lfm2": {"head_dim": 16},
    "mistral": {"sliding_window": None},
    "smollm3": {"no_rope_layer_interval": 4, "num_hidden_layers": 4},
    "olmo2": {"head_dim": 16},
    "olmo3": {
        "head_dim": 16,
        "layer_types": ["sliding_attention"] * 3 + ["full_attention"],
        "num_hidden_layers": 5,
    },
}


def _llama(program, folder, *arguments):
    command = [require_fetched("llama.cpp") / "bin" / program, "--model", folder / "model.gguf", *arguments]
    # Logs print tokens one by one, and a token may be half a character.
    result = subprocess.run(
        list(map(str, command)), stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
    )
    assert result.returncode == 0, result.stderr[-6000:]
    return result.stdout


def llama_ids(folder, text):
    (folder / "text.txt").write_bytes(text.encode())
    flags = ("--ids", "--no-escape", "--log-disable")
    return json.loads(_llama("llama-tokenize", folder, "--file", folder / "text.txt", *flags))


def llama_logits(folder, prompt):
    """Those that follow the prompt's last token."""
    flags = ("--threads", 1, "--ctx-size", 256, "--no-warmup", "--flash-attn", "off", "--no-escape")
    _llama("llama-debug", folder, "--prompt", prompt, "--save-logits", "--logits-output-dir", folder, *flags)
    return np.fromfile(folder / "llamacpp-model.bin", np.float32)


@contextmanager
def llama_server(folder, *flags):
    """Gives a function that posts to a server of the test's own, which runs the file's template."""
    port = _unused_port()
    command = [require_fetched("llama.cpp") / "bin/llama-server", "--model", folder / "model.gguf", "--jinja"]
    command += ["--offline", "--host", _LOOPBACK, "--port", str(port), "--threads", "1", "--no-warmup"]
    with _serving([*command, "--ctx-size", "256", *flags], folder / "log.txt", "server is listening"):
        yield functools.partial(_post, port)


def llama_vectors(folder, texts):
    """Each text's embedding, of length 1. llama-embedding may exit before it has printed them."""
    with llama_server(folder, "--embeddings", "--flash-attn", "off") as post:
        return np.array([each["embedding"] for each in post("v1/embeddings", {"input": texts})["data"]])


def llama_reply(folder, question, max_tokens):
    """The greedy reply through the file's own template, and why it ended: "stop" or "length"."""
    request = {"messages": [{"role": "user", "content": question}], "temperature": 0}
    with llama_server(folder) as post:
        (choice,) = post("v1/chat/completions", request | {"max_tokens": max_tokens})["choices"]
    return choice["message"]["content"], choice["finish_reason"]


def llama_prompt_ids(post, messages, tools=None):
    """The ids that the server feeds the model for a chat."""
    prompt = post("apply-template", {"messages": messages} | ({"tools": tools} if tools else {}))["prompt"]
    return post("tokenize", {"content": prompt, "add_special": True})["tokens"]


class Ollama:
    def __init__(self, home):
        self.program, self.port = require_fetched("ollama") / "bin/ollama", _unused_port()
        self.variables = {"HOME": str(home), "OLLAMA_MODELS": str(home / "models")}
        self.variables |= {"OLLAMA_HOST": f"{_LOOPBACK}:{self.port}", "OLLAMA_NO_CLOUD": "1"}

    def create(self, name, folder):
        assert (folder / "model.gguf").exists()  # or Ollama would look for it in its registry
        run(self.program, "create", name, "--file", folder / "Modelfile", **self.variables)

    def chat(self, name, messages, max_tokens=1, **request):
        options = {"temperature": 0, "num_predict": max_tokens, "num_ctx": 8192, "num_thread": 1}
        body = {"model": name, "messages": messages, "stream": False, "options": options}
        return _post(self.port, "api/chat", body | request)

    def best_logprob(self, name, prompt):
        """The log-probability of the likeliest token after a prompt, with no template."""
        options = {"temperature": 0, "repeat_penalty": 1, "num_predict": 1, "num_ctx": 512, "num_thread": 1}
        body = {"model": name, "prompt": prompt, "raw": True, "stream": False, "logprobs": True}
        return _post(self.port, "api/generate", body | {"options": options})["logprobs"][0]["logprob"]

    def prompt(self, name, messages, **request):
        return self.chat(name, messages, _debug_render_only=True, **request)["_debug_info"][
            "rendered_template"
        ]

    def show(self, name):
        return _post(self.port, "api/show", {"model": name})


@contextmanager
def ollama_server(home):
    """A server of the test's own, with its cloud features off."""
    ollama = Ollama(home)
    with _serving([ollama.program, "serve"], home / "log.txt", "Listening on", ollama.variables):
        yield ollama


def _unused_port():
    with socket.create_server((_LOOPBACK, 0)) as unused:
        return unused.getsockname()[1]


@contextmanager
def _serving(command, log, ready, variables=()):
    with (
        log.open("w") as output,
        subprocess.Popen(command, env=os.environ | dict(variables), stdout=output, stderr=output) as server,
    ):
        try:
            deadline = time.monotonic() + 60
            while ready not in (text := log.read_text(errors="replace")):
                assert server.poll() is None and time.monotonic() < deadline, text[-6000:]
                time.sleep(0.05)
            yield
        finally:
            server.terminate()


def _post(port, path, body):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(f"http://{_LOOPBACK}:{port}/{path}", json.dumps(body).encode(), 120) as reply:
            return json.load(reply)
    except urllib.error.HTTPError as error:
        with error:
            raise AssertionError(error.read().decode()) from None
