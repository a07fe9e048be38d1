"""Run the `two-dot` command in a subprocess."""

import os
import subprocess
import sys
import time
from pathlib import Path

from .servers import find_closed_port

CLI_PATH = str(Path(sys.executable).with_name("two-dot"))


def run_cli(*arguments, **environment):
    command = [CLI_PATH, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment, timeout=300)


def launch_two_processes(*arguments):
    """Run two CPU processes over loopback, as two `accelerate launch` machines with separate caches. Return stdouts."""
    launch_command = [
        sys.executable,
        "-m",
        "accelerate.commands.launch",
        "--multi_gpu",
        "--num_machines=2",
        "--num_processes=2",
    ]
    launch_command += ["--main_process_ip=127.0.0.1", f"--main_process_port={find_closed_port()}", "--same_network"]
    processes = [
        subprocess.Popen(
            [*launch_command, f"--machine_rank={rank}", "-m", "harness", *map(str, arguments)],
            env=os.environ | {"TWO_DOT_CACHE": f"cache-{rank}", "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank in range(2)
    ]
    try:
        outputs = [process.communicate(timeout=200) for process in processes]
    finally:
        for process in processes:
            process.terminate()
    assert [process.returncode for process in processes] == [0, 0], outputs
    return [stdout for stdout, _ in outputs]


def kill_when(condition, command):
    """Start `command`, and send it SIGKILL as soon as `condition()` is true."""
    process = subprocess.Popen(list(map(str, command)), stderr=subprocess.PIPE, text=True)
    deadline = time.monotonic() + 120
    try:
        while not condition():
            assert process.poll() is None, process.stderr.read()
            assert time.monotonic() < deadline
            time.sleep(0.002)
    finally:
        process.kill()
        process.communicate()
