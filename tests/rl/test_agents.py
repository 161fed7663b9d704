import itertools

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.evaluation import evaluate_policy
from torch import nn

from brittle import InputError
from brittle.core.draws import fork_rng
from brittle.rl import CARRL, Greedy, ObservationAttack


class PixelEnv(gymnasium.Env):
    """Pixels with their channels last, as in Atari."""

    observation_space, action_space = Box(0, 255, (36, 36, 4), np.uint8), Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.integers(0, 256, (36, 36, 4), dtype=np.uint8), {}


def make_untrained_agent(algorithm, policy, env, **settings):
    with fork_rng():
        return algorithm(policy, env, device="cpu", **settings)


def test_radius_zero_is_the_plain_dqn():
    dqn = make_untrained_agent(DQN, "MlpPolicy", "CartPole-v1", buffer_size=1)
    observations = np.random.default_rng(0).normal(0, 10, (500, 4)).astype(np.float32)
    with torch.no_grad():
        # Both actions occur, some with near-tied Q-values.
        dqn.q_net.q_net[-1].bias[1] -= dqn.q_net(torch.tensor(observations)).diff().median()
    decision, actions = CARRL(dqn, 0).decide(observations), dqn.predict(observations, deterministic=True)[0]
    assert set(actions) == {0, 1}
    assert np.array_equal(decision.action, actions)
    assert np.array_equal(decision.lower, dqn.q_net(torch.tensor(observations)).detach())
    assert not decision.value_lost.any()


@pytest.mark.parametrize(("norm", "max_change"), [("linf", 0.7), ("l2", 0.5)])
def test_linear_network_has_exact_bounds_and_selects_the_best_worst_case(linear_network, norm, max_change):
    network = linear_network([[3, 2, 9], [0, 0, 0]], [1, 0.8])
    assert Greedy(network).act(np.zeros(3)) == 0
    action, lower, upper, value_lost = CARRL(network, [0.1, 0.2, 0], norm).decide(np.zeros(3))
    assert action == 1
    assert [*lower, *upper, value_lost] == pytest.approx(
        [1 - max_change, 0.8, 1 + max_change, 0.8, 0.2 + max_change], abs=1e-4
    )


def test_bounds_are_restricted_to_the_observation_space(linear_network):
    agent = CARRL(linear_network([[1], [0]], [0, -0.1]), 0.5, space=Box(0, 1, (1,)))
    assert agent.decide(np.zeros(1)).lower == pytest.approx([0, -0.1], abs=1e-4)


@pytest.mark.parametrize("method", ["interval", "fast-lin", "crown", "alpha-crown"])
@pytest.mark.parametrize("seed", range(2))
def test_certificate_holds_for_every_true_state_in_the_ball(random_network, method, seed):
    generator, network = np.random.default_rng(seed), random_network(3, 5, seed)
    observed, radius = 3 * generator.normal(size=(20, 3)), generator.uniform(0, 1, 3)
    decision = CARRL(network, radius, method=method).decide(observed)
    offsets = np.array([*itertools.product((-1, 1), repeat=3), *generator.uniform(-1, 1, (200, 3))])
    values = network(torch.tensor(observed + offsets[:, None] * radius).float()).detach().numpy()
    assert ((decision.lower <= values) & (values <= decision.upper)).all()
    value_lost = values.max(2) - values[:, np.arange(20), decision.action]
    assert value_lost.any()
    assert (value_lost <= decision.value_lost).all()


def test_convolutional_q_networks_on_pixels():
    env = PixelEnv()
    settings = {"buffer_size": 1, "policy_kwargs": {"features_extractor_kwargs": {"features_dim": 32}}}
    dqn = make_untrained_agent(DQN, "CnnPolicy", env, **settings)
    true_observation, _ = env.reset(seed=0)
    frames = np.stack([true_observation, 255 - true_observation])
    values = dqn.q_net(dqn.policy.obs_to_tensor(frames)[0]).detach().numpy()
    assert np.array_equal(CARRL(dqn, 0, space=env.observation_space).decide(frames).lower, values)
    observed, _ = ObservationAttack(env, dqn, radius=2.5).reset(seed=0)
    assert (observed.dtype, np.abs(observed.astype(int) - true_observation).max()) == (np.uint8, 2)
    decision = CARRL(dqn, 2, space=env.observation_space).decide(observed)
    assert ((decision.lower <= values[0]) & (values[0] <= decision.upper)).all()
    assert (
        decision.lower > CARRL(dqn, 2, method="interval", space=env.observation_space).decide(observed).lower
    ).all()


@pytest.mark.filterwarnings("ignore:Evaluation environment")
def test_evaluate_policy_accepts_carrl(cartpole_policy):
    env = gymnasium.make("CartPole-v1", max_episode_steps=30)
    env.reset(seed=0)
    assert evaluate_policy(CARRL(cartpole_policy, 0.01), env, n_eval_episodes=1) == (30, 0)


def test_user_network_is_not_modified(random_network):
    network = random_network(3, 2).train()
    CARRL(network, 0.1).act(np.zeros(3))
    assert network.training
    assert all(weight.requires_grad and weight.grad is None for weight in network.parameters())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda network: CARRL(network, -1), "must be finite and not negative"),
        (lambda network: CARRL(network, np.nan), "must be finite and not negative"),
        (lambda network: CARRL(network, [1, 2]), "one for each value"),
        (lambda network: CARRL(network, 1, norm="l0"), "must be linf or l2.*'l0'"),
        (lambda network: CARRL(network, 1, method="guess"), "Unknown method"),
        (lambda network: CARRL(network, 1, space=Discrete(3)), "Box"),
        (lambda network: CARRL(network, 1, space=Box(0, 1, (5,))), "cannot take observations"),
        (lambda network: CARRL(nn.Sequential(nn.Flatten(), network), 1), "pass `space="),
        (lambda network: CARRL(nn.Sequential(*network, nn.Hardswish()), 1), "hardswish.*CARRL needs"),
        (
            lambda network: CARRL(make_untrained_agent(PPO, "MlpPolicy", "CartPole-v1"), 1),
            "PPO has no Q-values",
        ),
        (lambda network: CARRL(network, 1).act(np.zeros(4)), "has shape"),
        (lambda network: CARRL(network, 0).act(np.full(3, np.nan)), "not finite"),
    ],
)
def test_invalid_input_raises_input_error(random_network, call, message):
    with pytest.raises(InputError, match=message):
        call(random_network(3, 2))
