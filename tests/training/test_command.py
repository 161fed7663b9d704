"""`brittle train`, including killed and distributed processes."""

import json
import os
import shlex
import socket
import subprocess
import sys
from pathlib import Path

from safetensors.torch import load_file

from brittle.cli.app import run

NETWORK_SOURCE = """
import os, signal
from pathlib import Path
import torch

def kill_process(module, inputs):
    if Path("killed/snapshot.safetensors").exists():
        os.kill(os.getpid(), signal.SIGKILL)

def build_model():
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 3))
    if "KILL_AFTER_SNAPSHOT" in os.environ:
        model.register_forward_pre_hook(kill_process)
    return model
"""
SETTINGS = "--eps 0.1 --effort quick --learning-rate 0.02 --epochs 5 -q"
TRAIN_COMMAND = f"train bars.npz {SETTINGS} --arch small-cnn --width 0.3 --no-mixed-precision"


def run_subprocess(arguments, *launcher, **environment):
    command = [sys.executable, *launcher, "-m", "brittle", *shlex.split(arguments)]
    return subprocess.run(
        command,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"} | environment,
        capture_output=True,
        text=True,
        timeout=300,
    )


def test_output_directory_works_with_report_audit_and_compare(bars_file, capsys):
    Path("train.toml").write_text('recipe = "trades"\nset = ["beta=2", "steps=2"]\n')
    assert run(shlex.split(f"{TRAIN_COMMAND} --config train.toml --out hard --json")) == 0
    record = json.loads(capsys.readouterr().out)
    assert (record["recipe"], record["options"]["beta"], record["options"]["steps"]) == ("trades", 2, 2)
    assert run(shlex.split(f"{TRAIN_COMMAND} --recipe standard --out plain")) == 0
    assert "held-out images" in capsys.readouterr().out
    page = Path("hard/report.html").read_text()
    assert run(["report", "hard"]) == 0
    assert Path("hard/report.html").read_text() == page
    assert page.count("<svg") == 2
    assert run(shlex.split("audit hard bars.npz --eps 0.1 --limit 20 --out check -q")) == 0
    assert run(shlex.split("compare hard/audit plain/audit --out both")) == 0


def test_overwrite_flag_replaces_run_and_onnx_flag_exports(bars_file, single_checkpoint, capsys):
    arguments = f"{TRAIN_COMMAND} --recipe standard --out model"
    assert run(shlex.split(f"{arguments} --learning-rate 1e6")) == 2
    captured = capsys.readouterr()
    assert "diverged" in captured.err
    assert "Report:" in captured.out
    assert run(shlex.split(arguments)) == 2
    assert "--overwrite" in capsys.readouterr().err
    assert run(shlex.split(f"{arguments} --overwrite --onnx")) == 0
    assert Path("model/model.onnx").is_file()


HOOK_SOURCE = """
def darken(image):
    return 0.9 * image

def log(metrics):
    with open("metrics.txt", "a") as file:
        print(*metrics, file=file)
"""


def test_norms_class_weights_augmentation_and_callback_flags(bars_file, single_checkpoint, capsys):
    Path("hooks.py").write_text(HOOK_SOURCE)
    flags = "--norm linf,l2 --class-weights 2=3 --augment hooks.py:darken --callback hooks.py:log --json"
    assert run(shlex.split(f"{TRAIN_COMMAND.replace('--eps 0.1', '--eps 0.1,0.5')} --epochs 15 {flags}")) == 0
    record = json.loads(capsys.readouterr().out)
    assert record["budgets"] == [{"norm": "linf", "eps": [0.1]}, {"norm": "l2", "eps": [0.5]}]
    assert (record["regimen"]["class_weights"], record["regimen"]["augment"]) == ([1, 1, 3], "custom")
    assert "epoch loss learning_rate" in Path("metrics.txt").read_text()


def test_list_shows_recipes_options_and_architectures(capsys):
    assert run(["train", "--list"]) == 0
    listing = capsys.readouterr().out
    assert all(word in listing for word in ("gandef", "temperature=100", "wrn-DEPTH-WIDTH"))


def test_killed_run_resumes_to_same_weights(bars_file):
    Path("net.py").write_text(NETWORK_SOURCE)
    arguments = f"train bars.npz {SETTINGS} --model net.py:build_model --out"
    assert run_subprocess(f"{arguments} killed", KILL_AFTER_SNAPSHOT="1").returncode == -9
    assert not Path("killed/result.json").exists()
    assert run(shlex.split(f"{arguments} killed")) == run(shlex.split(f"{arguments} uninterrupted")) == 0
    resumed, uninterrupted = (load_file(f"{name}/model.safetensors") for name in ("killed", "uninterrupted"))
    assert resumed["1.weight"].equal(uninterrupted["1.weight"])


def test_two_workers_match_single_process_weights(bars_file):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    addresses = f"--local-addr 127.0.0.1 --master-addr 127.0.0.1 --master-port {port}"
    launcher = f"-m torch.distributed.run --nproc-per-node 2 {addresses}"
    schedule = "--optimiser sgd --learning-rate 0.2 --batch-size 39 --class-weights 1,2,3"
    arguments = f"{TRAIN_COMMAND} --recipe standard {schedule} --out"
    process = run_subprocess(f"{arguments} two --json", *launcher.split())
    assert process.returncode == 0, process.stderr
    assert json.loads(process.stdout)["workers"] == 2
    assert run(shlex.split(f"{arguments} one")) == 0
    single_process, distributed = (load_file(f"{name}/model.safetensors") for name in ("one", "two"))
    assert all(values.allclose(distributed[name], atol=1e-5) for name, values in single_process.items())


RECIPE_SOURCE = """
from dataclasses import dataclass
from torch.nn.functional import cross_entropy
from brittle.training.recipes import Adversarial

@dataclass(frozen=True)
class Plain(Adversarial):
    weight: float = 1.0

    def loss(self, model, x, y, keys):
        return {} self.weight * cross_entropy(model(x), y)
"""


def test_recipe_from_file_trains_and_runs_can_be_compared(bars_file, single_checkpoint, capsys):
    def run_training(out):
        return run(shlex.split(f"{TRAIN_COMMAND} --recipe custom.py:Plain --set weight=0.5 --out {out}"))

    Path("custom.py").write_text(RECIPE_SOURCE.format(""))
    run_training("trained")
    Path("custom.py").write_text(RECIPE_SOURCE.format("0 *"))
    assert run_training("trained") == 2
    run_training("untrained")
    capsys.readouterr()
    assert run(["compare", "untrained", "trained", "--json"]) == 0
    runs = json.loads(capsys.readouterr().out)["runs"]
    assert [Path(entry["folder"]).parts[0] for entry in runs] == ["trained", "untrained"]


def test_config_file_cannot_execute_recipe_source(bars_file, capsys):
    Path("custom.py").write_text("open('ran', 'w').close()")
    Path("run.toml").write_text('recipe = "custom.py:Plain"')
    assert run(shlex.split(f"{TRAIN_COMMAND} --config run.toml")) == 2
    assert "Python source" in capsys.readouterr().err
    assert not Path("ran").exists()
