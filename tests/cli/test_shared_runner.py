"""Every evaluating command resumes, protects its directory, stops at a time limit and divides its work."""

import json
import multiprocessing
import signal
import socket
import sys
from pathlib import Path

import numpy as np
import pytest
from torch.distributed import TCPStore

from brittle import load_result
from brittle.runtime import context

SHARD_SIZE = 20
IMAGES = "net.py:build few.npz"
COMMANDS = {
    "audit": f"audit {IMAGES} --eps 0.05",
    "attack": f"attack pgd {IMAGES} --eps 0.05 --steps 5",
    "substitute": f"attack substitute {IMAGES} --eps 0.05 --set rounds=2 --set epochs=2",
    "patch": f"attack patch {IMAGES} --area 25% --target 1 --steps 8",
    "certify": "certify net.py:build many.npz --eps 0.05 --limit 200",
    "smoothing": "certify net.py:build many.npz --eps 0.1 --method smoothing --samples 100 --limit 200",
    "corruptions": f"corruptions {IMAGES} --corruptions noise,fog --severities 1,5",
    "detect": "detect net.py:build many.npz --train train.npz --detector blur,input-pca --limit 2 --fpr 0.25",
    "study": "study boundary net.py:build net.py:other few.npz --eps 0.05 --quick",
    "transfer": "study transfer net.py:build net.py:other few.npz --eps 0.05 --steps 3",
    "carrl": "rl carrl --env collision --seeds 3 --steps 200 --episodes 3 --horizon 8 --eps 0.1",
    "adversary": "rl adversary --seeds 3 --games 5 --steps 1 --victim-steps 1 --joints 0",
}
# The command line with small shards. It is killed once it has stored the shard with index KILL.
LAUNCHER = f"""
import os, sys, torch
from brittle.cli import main
from brittle.runtime import context, runner
from brittle.runtime.run_directory import RunDirectory

def save_and_kill(self, key, shard, save_shard=RunDirectory.save_shard):
    save_shard(self, key, shard)
    if str(key) == os.environ["KILL"]:
        os.kill(os.getpid(), 9)

def log_and_run(*arguments, run_assignment=runner._run_assignment):
    open("worker-" + os.environ.get("RANK", "0"), "w").close()
    return run_assignment(*arguments)

os.environ.update(variables)
sys.argv[1:], sys.stdout = line.split(), open("stdout-" + os.environ.get("RANK", "0"), "w")
torch.set_num_threads(1)
runner._run_assignment = log_and_run
context.get_max_shard_size = lambda shape: {SHARD_SIZE}
if "KILL" in os.environ:
    RunDirectory.save_shard = save_and_kill
main()
"""
# A fork server imports these once, which takes longer than most of the commands.
PRELOADED_MODULES = ["brittle.cli", "scipy.optimize", "torch._dynamo"]
PRELOADED_MODULES += [
    f"brittle.api.{name}" for name in ("attack", "certify", "corruptions", "detect", "rl", "study")
]
# The keys that describe an attempt rather than its result.
VOLATILE_KEYS = {"seconds", "workers", "provenance"}

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's signals and interface names"),
    pytest.mark.parametrize("command", COMMANDS.values(), ids=COMMANDS),
]


@pytest.fixture(autouse=True)
def small_shards(workspace, monkeypatch):
    monkeypatch.setattr(context, "get_max_shard_size", lambda shape: SHARD_SIZE)
    with np.load("many.npz") as arrays:
        np.savez("train.npz", x=arrays["x"][-600:], y=arrays["y"][-600:])


def run_processes(line, *environments):
    """Run the command line in one process for each of `environments`, and return their exit codes."""
    server = multiprocessing.get_context("forkserver")
    server.set_forkserver_preload(PRELOADED_MODULES)
    processes = [
        server.Process(target=exec, args=(LAUNCHER, {"line": line, "variables": variables}))
        for variables in environments
    ]
    for process in processes:
        process.start()
    try:
        for process in processes:
            process.join(600)
        return [process.exitcode for process in processes]
    finally:
        for process in processes:
            process.kill()


def read_run(directory):
    """The record without its volatile keys, and the content of every file that is not derived from it."""
    files = {path.relative_to(directory): path for path in Path(directory).rglob("*") if path.is_file()}
    record = json.loads(
        files.pop(Path("result.json")).read_text(),
        object_hook=lambda table: {key: value for key, value in table.items() if key not in VOLATILE_KEYS},
    )
    del files[Path("report.html")], files[Path("summary.md")]
    return record, {name: path.read_bytes() for name, path in files.items()}


@pytest.fixture(scope="module")
def uninterrupted_runs():
    return {}


@pytest.fixture
def expected(brittle, command, uninterrupted_runs):
    """The exit status, the contents and the fingerprint of an uninterrupted run in one process."""
    if command not in uninterrupted_runs:
        status = brittle(f"{command} --out expected").status
        assert status in (0, 3)
        uninterrupted_runs[command] = (
            status,
            read_run("expected"),
            load_result("expected").record.get_fingerprint(),
        )
    return uninterrupted_runs[command]


def test_a_killed_run_resumes_to_the_same_result_and_is_replaced_only_on_purpose(brittle, command, expected):
    status, contents, fingerprint = expected
    # An RL result needs two seeds for its intervals.
    last_index = "1" if command.startswith("rl") else "0"
    assert run_processes(f"{command} --out run", {"KILL": last_index}) == [-signal.SIGKILL]
    assert not Path("run/result.json").exists()
    assert "--overwrite" in brittle(f"{command} --out run --seed 1").err

    # No time for more shards, so whatever this reports was stored before the kill.
    partial = brittle(f"{command} --out run --time-limit 1e-9")
    assert "time limit" in partial.out.lower(), partial.err
    assert not load_result("run").complete

    assert brittle(f"{command} --out run").status == status
    assert read_run("run") == contents
    assert read_run(load_result("run").save("copy")) == contents

    Path("options.toml").write_text('seed = 1\nout = "run"')
    refusal = brittle(f"{command} --config options.toml")
    assert (refusal.status, refusal.err.count("\n")) == (2, 1)
    assert "differs in" in refusal.err
    assert read_run("run") == contents
    assert brittle(f"{command} --config options.toml --overwrite").status in (0, 3)
    assert load_result("run").record.get_fingerprint() != fingerprint


def test_two_workers_divide_the_work_and_agree_with_one(command, expected):
    """The test provides the store and the variables, as torchrun does. test_processes.py runs torchrun."""
    status, contents, _ = expected
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())
    shared = {"MASTER_ADDR": store.host, "MASTER_PORT": str(port), "TORCHELASTIC_USE_AGENT_STORE": "True"}
    shared |= {"WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "lo"}
    environments = [shared | {"RANK": rank, "LOCAL_RANK": rank} for rank in "01"]
    assert run_processes(f"{command} --out run --json", *environments) == [status, 0]
    assert json.loads(Path("stdout-0").read_text())["complete"]
    assert not Path("stdout-1").read_text()
    assert Path("worker-1").exists()
    assert read_run("run") == contents
