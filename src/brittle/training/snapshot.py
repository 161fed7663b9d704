"""The state that is needed to resume training, in one safetensors file."""

import json
from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor, nn

from brittle.models.checkpoints import StateDict, write_weights
from brittle.models.errors import wrap_input_error
from brittle.schemas.training import Checkpoint
from brittle.training.loop import PhaseTrainer


class TrainerState(BaseModel):
    """The progress of a `Trainer`. The field names are stored in the snapshot."""

    # The index of the current phase.
    phase: int = 0
    # The time spent on completed phases.
    seconds: float = 0.0
    # The progress of the last phase when a checkpoint was last considered.
    checked: float = 0.0
    checkpoints: list[Checkpoint] = []
    # The cost of validating each checkpoint, as a fraction of the run.
    validation_costs: list[float] = []
    validation_seconds: float = 0.0
    # The index of the best checkpoint.
    chosen: int = 0
    first_loss: float | None = None
    # The loss of each step since the latest checkpoint.
    losses: list[float] = []
    # The epoch at which the loss diverged.
    diverged: float | None = None


class Snapshot(NamedTuple):
    state: TrainerState
    tensors: StateDict
    # The step, seconds and `GradScaler` state of the `PhaseTrainer`.
    counters: dict

    @property
    def best_weights(self) -> StateDict:
        return _select_prefix("best", self.tensors)

    def restore_training(self, modules: nn.Module, trainer: PhaseTrainer) -> None:
        modules.load_state_dict(_select_prefix("learners", self.tensors))
        trainer.step, trainer.seconds = self.counters["step"], self.counters["seconds"]
        if self.counters["scaler"]:
            trainer.scaler.load_state_dict(self.counters["scaler"])
        for optimiser_index, optimiser in enumerate(trainer.optimisers):
            weights = [weight for group in optimiser.param_groups for weight in group["params"]]
            state = {
                index: {name: _match_layout(weight, values) for name, values in saved.items()}
                for index, weight in enumerate(weights)
                if (saved := _select_prefix(f"optimiser{optimiser_index}/{index}", self.tensors))
            }
            optimiser.load_state_dict(optimiser.state_dict() | {"state": state})


def write_snapshot(
    path: Path, state: TrainerState, best_weights: StateDict, modules: nn.Module, trainer: PhaseTrainer
) -> None:
    groups = {"best": best_weights, "learners": modules.state_dict()}
    for optimiser_index, optimiser in enumerate(trainer.optimisers):
        groups |= {
            f"optimiser{optimiser_index}/{index}": moments
            for index, moments in optimiser.state_dict()["state"].items()
        }
    counters = {"step": trainer.step, "seconds": trainer.seconds, "scaler": trainer.scaler.state_dict()}
    write_weights(
        path,
        {f"{prefix}/{name}": values for prefix, group in groups.items() for name, values in group.items()},
        {"standing": state.model_dump_json(), "counters": json.dumps(counters)},
    )


def read_snapshot(path: Path) -> Snapshot | None:
    if not path.exists():
        return None
    with (
        wrap_input_error(f"{path} is corrupt", "delete it to restart training"),
        safe_open(path, "pt") as file,
    ):
        metadata = file.metadata()
        state = TrainerState.model_validate_json(metadata["standing"])
        return Snapshot(state, load_file(path), json.loads(metadata["counters"]))


def _select_prefix(group: str, tensors: StateDict) -> StateDict:
    prefix = f"{group}/"
    return {name.removeprefix(prefix): values for name, values in tensors.items() if name.startswith(prefix)}


def _match_layout(weight: Tensor, values: Tensor) -> Tensor:
    """Fused Adam iterates over a weight and its moments in memory order, so their strides must be equal."""
    return weight.detach().clone().copy_(values) if values.shape == weight.shape else values
