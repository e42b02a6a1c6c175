"""A `sglang.launch_server` process on loopback."""

import contextlib
import json
import os
import secrets
import signal
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

from tests.sglang_engine.conftest import ON_GPU, SMALL, free_port
from tests.vllm_engine.server import HTTP

ROOT = Path(__file__).parents[2]
ON_CPU = """
from tests.helpers import Rewriting, in_runner
from tests.sglang_engine import stand_ins

stand_ins.install()
in_runner(Rewriting()).start()
"""


class Server:
    def __init__(self, log):
        self.port, self.log = free_port(), log
        self.admin_key = secrets.token_hex()  # SGLang changes weights over HTTP only for a caller who has it

    def post(self, path, **body):
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {self.admin_key}"}
        request = urllib.request.Request(f"http://127.0.0.1:{self.port}{path}", json.dumps(body).encode(), headers)
        return HTTP.open(request, timeout=600).read().decode()


@contextlib.contextmanager
def serve(folder, scratch, *flags):
    """`scratch` is a folder for the log, and for what each of the server's processes must run first on a CPU."""
    scratch.mkdir(exist_ok=True)
    if not ON_GPU:
        (scratch / "sitecustomize.py").write_text(ON_CPU)
    server = Server(log := scratch / "log")
    settings = SMALL | {"model_path": folder, "port": server.port, "admin_api_key": server.admin_key}
    usual = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    command = [sys.executable, "-m", "sglang.launch_server", *usual, *flags]
    paths = filter(None, [str(ROOT), str(scratch), os.environ.get("PYTHONPATH")])
    env = os.environ | {"TORCH_LOGS": "recompiles", "PYTHONPATH": os.pathsep.join(paths)}
    with log.open("w") as file:
        process = subprocess.Popen(command, env=env, stdout=file, stderr=file, start_new_session=True)
    try:
        deadline = time.monotonic() + 1200
        while "ready to roll" not in log.read_text():
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()[-12000:]
            time.sleep(1)
        yield server
        _, is_compiled, afterwards = log.read_text().rpartition("kernels are ready")
        assert is_compiled and "Recompiling" not in afterwards, afterwards[-12000:]
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
