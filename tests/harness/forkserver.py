"""Starts Ray's workers by forking one process that has torch and transformers imported.

A run has eight or more workers, and each would spend several seconds on these imports. Ray and verl are still
imported afresh in each worker. The demo's test runs without this.

    python forkserver.py serve SOCKET
    python forkserver.py run SOCKET SCRIPT ARGUMENTS...     (given to Ray as py_executable)
"""

import importlib
import json
import os
import signal
import socket
import sys

PRELOADED = (
    "torch._dynamo",
    "torch.distributed.checkpoint.state_dict",
    "torch.distributed.fsdp",
    "torchdata.stateful_dataloader",
    "tensordict",
    "pandas",
    "fastapi",
    "peft",
    "transformers.models.auto.processing_auto",
    "transformers.models.qwen3.modeling_qwen3",
)


def serve(path):
    import gc

    for name in PRELOADED:
        importlib.import_module(name)
    assert "ray" not in sys.modules, "Ray reads its worker's environment when it is imported"
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(path)
    listener.listen(32)
    print("ready", flush=True)
    while True:
        connection, _ = listener.accept()
        if os.fork() == 0:
            listener.close()
            return _become_worker(connection)
        connection.close()


def _become_worker(connection):
    import runpy
    import threading

    os.setsid()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    _, descriptors, _, _ = socket.recv_fds(connection, 1, 3)
    for target, descriptor in enumerate(descriptors):
        os.dup2(descriptor, target)
        os.close(descriptor)
    request = json.loads(connection.makefile().readline())
    os.chdir(request["cwd"])
    os.environ.clear()
    os.environ.update(request["environment"])

    def die_with_client():
        connection.recv(1)
        os.kill(os.getpid(), signal.SIGKILL)

    threading.Thread(target=die_with_client, daemon=True).start()
    sys.argv = request["arguments"]
    sys.path[0] = os.path.dirname(sys.argv[0])
    runpy.run_path(sys.argv[0], run_name="__main__")


def run(path, *arguments):
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(path)
    socket.send_fds(connection, [b"."], [0, 1, 2])
    request = {"arguments": arguments, "cwd": os.getcwd(), "environment": dict(os.environ)}
    connection.sendall(json.dumps(request).encode() + b"\n")
    connection.recv(1)


if __name__ == "__main__":
    {"serve": serve, "run": run}[sys.argv[1]](*sys.argv[2:])
