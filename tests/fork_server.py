"""Runs `ddre` and `python -P -c` in forks of a process that has already imported the libraries.

That saves 2 s a run. Each run still has its own process, arguments, environment, directory and streams, and imports
ddre itself. JAX reads its options when the server imports it, so a run that changes those needs a real subprocess.

A sweep's workers are forks too, unless the sweep itself is a real subprocess.

    python fork_server.py serve SOCKET
    python fork_server.py ddre SOCKET ARGUMENT ...
    python fork_server.py python SOCKET CODE
"""

import json
import os
import shlex
import socket
import socketserver
import sys
from pathlib import Path

PRELOADED_MODULES = (
    *("jax", "jax.scipy.special", "jaxtyping", "flax.linen", "numpyro", "optax", "scipy.special", "scipy.spatial"),
    *("jinja2", "matplotlib.figure", "matplotlib.backends.backend_agg", "polars", "pydantic.main", "rich.table"),
    *("typer", "yaml"),
)


def write_scripts(socket_path):
    """Write the scripts `ddre` and `python` beside the socket. The latter forks only for `-P -c CODE`."""
    ddre, python = (
        shlex.join([sys.executable, "-I", "-S", __file__, program, socket_path]) for program in ("ddre", "python")
    )
    scripts = {
        "ddre": f'exec {ddre} "$@"',
        "python": f'[ "$1 $2" = "-P -c" ] && exec {python} "$3"\nexec {shlex.quote(sys.executable)} "$@"',
    }
    for name, script in scripts.items():
        path = Path(socket_path).with_name(name)
        path.write_text(f"#!/bin/sh\n{script}\n")
        path.chmod(0o700)


def run_program(request):
    """Run the program of `request` in this process, and return unless it exits by itself."""
    os.chdir(request["directory"])
    os.environ.clear()
    os.environ.update(request["environment"])
    if request["program"] == "python":
        exec(request["arguments"][0], {"__name__": "__main__"})
    else:
        from ddre_cli.cli.app import main

        sys.executable = request["executable"]
        sys.argv = ["ddre", *request["arguments"]]
        main()


class RequestHandler(socketserver.StreamRequestHandler):
    def handle(self):
        streams = socket.recv_fds(self.connection, 1, 3)[1]
        request = json.loads(self.rfile.readline())
        if process_id := os.fork():
            self.wfile.write(b"%d" % os.waitstatus_to_exitcode(os.waitpid(process_id, 0)[1]))
            return
        exit_status = 0
        try:
            for target, stream in enumerate(streams):
                os.dup2(stream, target)
            run_program(request)
        except SystemExit as system_exit:
            exit_status = system_exit.code if isinstance(system_exit.code, int) else int(system_exit.code is not None)
        except BaseException as error:
            sys.excepthook(type(error), error, error.__traceback__)
            exit_status = 1
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(exit_status)


def serve_requests(socket_path):
    """Serve until standard input closes, which it does when the test process ends."""
    import gc
    import importlib
    import select

    for name in PRELOADED_MODULES:
        importlib.import_module(name)
    gc.freeze()
    write_scripts(socket_path)
    with socketserver.ForkingUnixStreamServer(socket_path, RequestHandler) as server:
        print("ready", flush=True)
        while sys.stdin not in select.select([server, sys.stdin], [], [])[0]:
            server.handle_request()


def send_request(program, socket_path, *arguments):
    """Run `program` with this process's streams, and return its exit status."""
    request = {
        "program": program,
        "arguments": arguments,
        "directory": str(Path.cwd()),
        "environment": dict(os.environ),
        "executable": str(Path(socket_path).with_name("python")),
    }
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(socket_path)
        socket.send_fds(connection, [b"\0"], [0, 1, 2])
        connection.sendall(json.dumps(request).encode() + b"\n")
        return int(connection.recv(16))


if __name__ == "__main__":
    sys.exit(serve_requests(sys.argv[2]) if sys.argv[1] == "serve" else send_request(*sys.argv[1:]))
