"""Starts a run's processes by forking, since each of its ten would spend several seconds on the same imports.

One server has torch and transformers imported, and forks each run's ``main_ppo``. That imports Ray and verl in the
run's own environment, and leaves a copy of itself as a second server, which forks Ray's workers. The recipes' runs and
``eval`` go through the real commands, and their workers import Ray and verl afresh. The demo's test forks nothing.

    python forkserver.py serve SOCKET
    python forkserver.py run SOCKET SCRIPT ARGUMENTS...     (given to Ray as py_executable)
"""

import contextlib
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
    "datasets",
    "fastapi",
    "peft",
    "transformers.models.auto.processing_auto",
    "transformers.models.qwen3.modeling_qwen3",
)
PRELOADED_IN_A_RUN = ("verl.trainer.ppo.v1",)


def py_executable(path):
    return f"ray_kwargs.ray_init.runtime_env.py_executable={sys.executable} -S {__file__} run {path}"


class Forked:
    """A process from the server at ``path``, with as much of ``Popen`` as the tests use. It dies with this object."""

    def __init__(self, path, descriptors, **request):
        self.returncode, self._connection = None, socket.socket(socket.AF_UNIX)
        self._connection.connect(str(path))
        socket.send_fds(self._connection, [b"."], descriptors)
        self._connection.sendall(json.dumps(request, default=str).encode() + b"\n")
        self.pid = int.from_bytes(self._connection.recv(4), "big")

    def poll(self):
        with contextlib.suppress(BlockingIOError):
            return self.wait(socket.MSG_DONTWAIT)

    def wait(self, flags=0):
        if self.returncode is None:
            self.returncode = next(iter(self._connection.recv(1, flags)), -signal.SIGKILL)
        return self.returncode


def serve(path):
    for name in PRELOADED:
        importlib.import_module(name)
    assert "ray" not in sys.modules, "Ray reads a run's environment when it is imported"
    listener = _listen(path)
    print("ready", flush=True)
    _fork_for_each_client(listener)


def _listen(path):
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(path)
    listener.listen(32)
    return listener


def _fork_for_each_client(listener):
    import gc

    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        connection, _ = listener.accept()
        if os.fork() == 0:
            listener.close()
            return _serve_client(connection)
        connection.close()


def _serve_client(connection):
    import runpy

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
    connection.sendall(os.getpid().to_bytes(4, "big"))
    _die_at_the_end_of(connection)
    sys.argv = request["arguments"]
    if "workers" in request:
        _main_ppo(connection, request["workers"])
    else:
        sys.path[0] = os.path.dirname(sys.argv[0])
        runpy.run_path(sys.argv[0], run_name="__main__")


def _die_at_the_end_of(connection):
    import threading

    def watch():
        connection.recv(1)
        os.kill(os.getpid(), signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()


def _main_ppo(connection, workers):
    import atexit
    import runpy

    sys.path[0] = os.getcwd()
    for name in PRELOADED_IN_A_RUN:
        importlib.import_module(name)
    listener, (ours, theirs) = _listen(workers), socket.socketpair()
    if os.fork() == 0:
        connection.close()
        ours.close()
        _die_at_the_end_of(theirs)
        return _fork_for_each_client(listener)
    status = 0
    try:
        runpy.run_module("verl.trainer.main_ppo", run_name="__main__", alter_sys=True)
    except SystemExit as exit:
        status = exit.code if isinstance(exit.code, int) else int(exit.code is not None)
        print(exit.code, file=sys.stderr)
    atexit._run_exitfuncs()
    sys.stdout.flush()
    connection.sendall(bytes([status]))
    os._exit(status)


def run(path, *arguments):
    Forked(path, [0, 1, 2], arguments=arguments, cwd=os.getcwd(), environment=dict(os.environ)).wait()


if __name__ == "__main__":
    {"serve": serve, "run": run}[sys.argv[1]](*sys.argv[2:])
