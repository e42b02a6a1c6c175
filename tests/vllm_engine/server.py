"""A `vllm serve` process on loopback."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request

import torch

from tests.vllm_engine.documented import ROOT

HTTP = urllib.request.build_opener(urllib.request.ProxyHandler({}))
ON_CPU = "--worker-cls tests.vllm_engine.cpu_worker.WithoutInductor --kernel-config.enable_jit_warmup=false"


class Server:
    def __init__(self, port, log):
        self.url, self.log = f"http://127.0.0.1:{port}", log

    def get(self, path):
        return HTTP.open(self.url + path, timeout=60).read().decode()

    def post(self, path, **body):
        request = urllib.request.Request(
            self.url + path, json.dumps(body).encode(), {"Content-Type": "application/json"}
        )
        return HTTP.open(request, timeout=600).read().decode()

    def answer(self, path="/v1/completions", **body):
        greedy = {"temperature": 0, "ignore_eos": True, "return_token_ids": True}
        return json.loads(self.post(path, **greedy | body))["choices"][0]

    def metric(self, name):
        lines = self.get("/metrics").splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(f"vllm:{name}{{"))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextlib.contextmanager
def serve(folder, log, flags):
    port = free_port()
    flags = [*([] if torch.cuda.is_available() else ON_CPU.split()), *flags, "--host=127.0.0.1", f"--port={port}"]
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", folder, *flags]
    env = os.environ | {"TORCH_LOGS": "recompiles", "PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])}
    with log.open("w") as file:
        process = subprocess.Popen(command, env=env, stdout=file, stderr=file, start_new_session=True)
    try:
        deadline = time.monotonic() + 1200
        while "Application startup complete" not in log.read_text():
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()[-12000:]
            time.sleep(1)
        yield Server(port, log)
    finally:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(30)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
