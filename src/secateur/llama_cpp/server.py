"""A private llama-server process, which is the one program of llama.cpp that takes token ids."""

import http.client
import json
import secrets
import socket
import subprocess
import tempfile
import time
import weakref
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import torch

from secateur.core.errors import ModelError
from secateur.llama_cpp.programs import find_program, get_environment, summarize_log

_HOST = "127.0.0.1"
_ALLOWED_BIAS = 1000.0
_START_TIMEOUT, _POLL_INTERVAL = 600.0, 0.02


def _stop_process(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    process.wait()


class LlamaServer:
    """Listens on the loopback interface, under a random key. It stops on `close`, or when it is collected."""

    def __init__(self, path: Path, context_length: int, returns_hidden_states: bool = False) -> None:
        self.context_length, self._key = context_length, secrets.token_hex()
        with socket.create_server((_HOST, 0)) as probe:
            self._port = probe.getsockname()[1]
        arguments = ["--model", path, "--host", _HOST, "--port", self._port, "--threads", torch.get_num_threads()]
        arguments += ["--ctx-size", context_length, "--parallel", 1, "--cache-ram", 0, "--no-warmup", "--no-webui"]
        arguments += ["--device", "none"]  # latency tables describe the CPU
        if returns_hidden_states:  # a whole sequence must then fit in one batch
            arguments += ["--embeddings", "--pooling", "none", "-b", context_length, "-ub", context_length]
        with tempfile.TemporaryFile() as log:
            process = subprocess.Popen(
                [find_program("llama-server"), *map(str, arguments)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=get_environment() | {"LLAMA_API_KEY": self._key},
            )
            self.close = weakref.finalize(self, _stop_process, process)
            if not self._wait_until_ready(process):
                self.close()
                log.seek(0)
                raise ModelError(f"llama.cpp cannot load the GGUF file: {summarize_log(log.read())}")

    def _wait_until_ready(self, process: subprocess.Popen[bytes]) -> bool:
        deadline = time.monotonic() + _START_TIMEOUT
        while process.poll() is None and time.monotonic() < deadline:
            with suppress(ModelError):
                self.send_request("/tokenize", content="")
                return True
            time.sleep(_POLL_INTERVAL)
        return False

    def send_request(self, endpoint: str, **body: Any) -> Any:
        try:
            with closing(http.client.HTTPConnection(_HOST, self._port)) as connection:
                connection.request("POST", endpoint, json.dumps(body), {"Authorization": f"Bearer {self._key}"})
                response = connection.getresponse()
                content = response.read().decode(errors="replace")
        except (OSError, http.client.HTTPException) as error:
            raise ModelError(f"llama-server did not answer {endpoint}: {error}") from error
        if response.status != http.HTTPStatus.OK:
            raise ModelError(f"llama-server rejected {endpoint}: {content[:300]}")
        return json.loads(content)

    def compute_hidden_states(self, tokens: list[int]) -> torch.Tensor:
        """The input of the output layer at each position."""
        (result,) = self.send_request("/embedding", content=tokens)
        return torch.tensor([[torch.nan if x is None else x for x in row] for row in result["embedding"]])

    def generate_tokens(
        self, prompt: list[int], count: int, allowed: Sequence[int | str], cached: bool = False
    ) -> list[int]:
        """Exactly `count` greedy tokens from those `allowed`. The server fails on output that is not valid UTF-8."""
        settings = {
            "samplers": ["top_k"],
            "top_k": 1,
            "ignore_eos": True,
            "return_tokens": True,
            "cache_prompt": cached,
        }
        bias = [[token, _ALLOWED_BIAS] for token in allowed]
        return self.send_request("/completion", prompt=prompt, n_predict=count, logit_bias=bias, **settings)["tokens"]
