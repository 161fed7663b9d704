"""Agents that act on a trained Q-network: greedily, or on worst-case Q-values (CARRL)."""

import copy
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium.spaces import Box, Space
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.dqn.policies import QNetwork
from torch import Tensor, nn

from brittle.certifying import Unsupported, output_bounds, trace
from brittle.certifying.bounds import validate_method, validate_norm
from brittle.core.criterion import gather_class_logits
from brittle.core.errors import InputError
from brittle.core.norms import NORMS
from brittle.core.weighted_ball import WeightedLpBall, parse_radii
from brittle.models.errors import wrap_input_error
from brittle.rl.games.game import Array


def validate_box(space: Space | None) -> Box:
    if not isinstance(space, Box):
        raise InputError(
            f"The observation space is {type(space).__name__}, on which a radius is undefined: "
            "use an environment whose observation space is a Box."
        )
    return space


def expand_radii(radius: Any, shape: tuple[int, ...], name: str = "radius") -> Tensor:
    """Broadcast `radius` to the observation `shape`. `name` is the parameter that errors refer to."""
    try:
        return parse_radii(radius, name).expand(shape).contiguous()
    except RuntimeError:
        raise InputError(
            f"`{name}` of shape {np.shape(radius)} does not broadcast to observations of shape {shape}: "
            "pass one number, or one for each value."
        ) from None


def make_observation_ball(space: Box, radius: Any, norm: str, device: torch.device) -> WeightedLpBall:
    """Build the ball of `radius` within `space`. Its tensors are flat, to match `to_image_shape`."""
    tensors = (expand_radii(radius, space.shape), torch.tensor(space.low), torch.tensor(space.high))
    radii, low, high = (tensor.flatten().to(device, torch.float32) for tensor in tensors)
    is_integer = not np.issubdtype(space.dtype, np.floating)
    return WeightedLpBall(NORMS[validate_norm(norm)], radii, low, high, is_integer)


def to_image_shape(observations: Tensor) -> Tensor:
    """Reshape a batch to (N, 1, 1, D), since attacks take NCHW tensors."""
    return observations.reshape(len(observations), 1, 1, -1)


class Decision(NamedTuple):
    action: Array
    # Bounds on each action's Q-value at the true state.
    lower: Array
    upper: Array
    # An upper bound on how far another action's Q-value at the true state exceeds that of `action`.
    value_lost: Array


class Greedy:
    """The plain DQN, on a frozen copy of its network.

    `dqn` is a Stable-Baselines3 DQN, or any module from a batch of observations to their Q-values.
    `space` is the environment's observation space, optional for a DQN or a stack of linear layers.
    """

    def __init__(
        self, dqn: Any, space: Space | None = None, device: str | torch.device | None = None
    ) -> None:
        network = _get_q_network(dqn)
        dqn_space = network.observation_space if isinstance(network, QNetwork) else None
        self.space = validate_box(space or dqn_space or _infer_space(network))
        self.device = torch.device(device or next(network.parameters(), torch.empty(0)).device)
        self.network = make_frozen_copy(network, self.device)
        # Stable-Baselines3 trains on images with channels first, whatever the environment's layout.
        shape = self.space.shape
        self._needs_transpose = (
            dqn_space is not None and is_image_space(dqn_space) and dqn_space.shape != shape
        )
        self._sample_batch = torch.tensor(np.zeros(shape).clip(self.space.low, self.space.high)[None])
        self._sample_batch = self._sample_batch.to(self.device, torch.float32)
        with wrap_input_error(
            f"The policy cannot take observations of shape {shape}", "check that it is for this environment"
        ):
            values = self.compute_q_values(self._sample_batch)
        if not isinstance(values, Tensor) or values.ndim != 2 or not values.isfinite().all():
            raise InputError(
                "The policy does not return a finite Q-value for each action: check its weights."
            )
        self.action_count = values.shape[1]

    def compute_q_values(self, observations: Tensor) -> Tensor:
        """Return the Q-values of a batch, with shape (N, `action_count`)."""
        return self.network(self._to_network_layout(observations))

    def compute_scores(self, observations: Tensor) -> Tensor:
        """Return the per-action scores whose argmax is the agent's action."""
        return self.compute_q_values(observations)

    def act(self, observations: Array) -> Array:
        """Return the action for one observation, or the actions for a batch."""
        batch, is_single = self._to_batch(observations)
        actions = self.compute_scores(batch).argmax(1).cpu().numpy()
        return actions[0] if is_single else actions

    def predict(self, observation: Array, *_: Any, **__: Any) -> tuple[Array, None]:
        """Call `act` with Stable-Baselines3's signature, which `evaluate_policy` requires."""
        return self.act(observation), None

    def _to_network_layout(self, observations: Tensor) -> Tensor:
        return observations.movedim(-1, -3) if self._needs_transpose else observations

    def _to_batch(self, observations: Array) -> tuple[Tensor, bool]:
        values = np.array(observations, dtype=np.float32)
        is_single = values.shape == self.space.shape
        if not is_single and values.shape[1:] != self.space.shape:
            raise InputError(
                f"The observation has shape {values.shape}, expected {self.space.shape} or a batch of those: "
                "pass the environment's observation space to the agent as `space`."
            )
        if not np.isfinite(values).all():
            raise InputError("The observation is not finite, so no action is safe: check the environment.")
        return torch.from_numpy(values[None] if is_single else values).to(self.device), is_single


class CARRL(Greedy):
    """Takes the action with the highest worst-case Q-value (Everett, Lütjens and How, 2021).

    The true observation is assumed to lie in `space`, within `radius` of the observed one.
    `radius` is in the observation's units: one number, or one for each value. `method` is one of
    "interval", "fast-lin", "crown" and "alpha-crown". At radius zero this is the plain DQN.
    """

    def __init__(
        self,
        dqn: Any,
        radius: Any,
        norm: str = "linf",
        method: str = "crown",
        *,
        space: Space | None = None,
        device: str | torch.device | None = None,
    ) -> None:
        super().__init__(dqn, space, device)
        self.norm, self.method = validate_norm(norm), validate_method(method)
        ball = make_observation_ball(self.space, radius, norm, self.device)
        self._radii, self._low, self._high = (
            self._to_network_layout(tensor.view(self.space.shape))
            for tensor in (ball.radii, ball.low, ball.high)
        )
        self._has_radius = bool(self._radii.any())
        try:
            self._traced = trace(self.network, self._to_network_layout(self._sample_batch))
        except Unsupported as error:
            raise InputError(
                f"The Q-network {error.reason}: CARRL needs linear layers, convolutions and activations."
            ) from None

    def compute_bounds(self, observations: Tensor) -> tuple[Tensor, Tensor]:
        """Return lower and upper bounds on the Q-values at the true state, for a batch."""
        if not self._has_radius:
            # The bounds' rounding tolerance could break a near tie the other way.
            values = self.compute_q_values(observations)
            return values, values
        centre = self._to_network_layout(observations.detach())
        box = self._low.minimum(centre), self._high.maximum(centre)
        return output_bounds(self._traced, centre, self._radii, self.norm, self.method, box)

    def compute_scores(self, observations: Tensor) -> Tensor:
        """Return the lower bounds, with the Q-values' gradient as a straight-through estimate."""
        lower = self.compute_bounds(observations)[0]
        if lower.requires_grad or not observations.requires_grad:
            return lower
        values = self.compute_q_values(observations)
        return lower + (values - values.detach())

    def decide(self, observations: Array) -> Decision:
        """Return the action and its certificate, for one observation or for a batch."""
        batch, is_single = self._to_batch(observations)
        lower, upper = self.compute_bounds(batch)
        action = lower.argmax(1)
        # Tighter than the paper's bound, whose maximum includes the selected action.
        max_other_value = upper.scatter(1, action[:, None], -torch.inf).amax(1)
        tensors = (action, lower, upper, (max_other_value - gather_class_logits(lower, action)).clamp(min=0))
        return Decision(
            *(tensor.cpu().numpy()[0] if is_single else tensor.cpu().numpy() for tensor in tensors)
        )


def make_frozen_copy(network: nn.Module, device: torch.device) -> nn.Module:
    with torch.inference_mode(False):
        return copy.deepcopy(network).to(device, torch.float32).eval().requires_grad_(False)


def _get_q_network(dqn: Any) -> nn.Module:
    network = dqn.policy if isinstance(dqn, BaseAlgorithm) else dqn
    if isinstance(getattr(network, "q_net", None), QNetwork):
        return network.get_submodule("q_net")
    if isinstance(dqn, BaseAlgorithm) or not isinstance(dqn, nn.Module):
        raise InputError(
            f"A {type(dqn).__name__} has no Q-values: pass a Stable-Baselines3 DQN, or a PyTorch module "
            "with one output for each action."
        )
    return dqn


def _infer_space(network: nn.Module) -> Box:
    if isinstance(network, nn.Sequential) and len(network):
        network = network[0]
    if not isinstance(network, nn.Linear):
        raise InputError("The network's input shape cannot be inferred: pass `space=env.observation_space`.")
    return Box(-np.inf, np.inf, (network.in_features,))
