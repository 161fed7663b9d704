"""The schemas of result.json for `brittle rl`, documented in docs/result-format.md."""

import statistics
from collections.abc import Sequence
from typing import Annotated, Literal, Self, get_args

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator
from scipy.special import stdtrit

from brittle.schemas.base import FingerprintedRecord, Interval, Metrics, Schema
from brittle.schemas.encoded_image import EncodedImage

# An attack on the plain Q-network, an attack on the agent's real decisions, and uniform noise.
Condition = Literal["direct", "adaptive", "noise"]
Opponent = Literal["normal", "still", "random", "adversary"]
# The part of the victim's observation that is fixed at its initial value.
Mask = Literal["nothing", "joints", "blocker"]
GameOutcome = Literal["crossed", "tackled", "left the field", "out of time"]


class SeedEstimate(Schema):
    """A mean over seeds, with Student's 95% interval."""

    mean: float
    interval: Interval
    per_seed: Annotated[list[float], Field(min_length=2)]

    @classmethod
    def from_seeds(cls, per_seed: Sequence[float]) -> Self:
        values = list(map(float, per_seed))
        mean, count = statistics.fmean(values), len(values)
        half_width = float(stdtrit(count - 1, 0.975)) * statistics.stdev(values) / count**0.5
        return cls(mean=mean, interval=(mean - half_width, mean + half_width), per_seed=values)


class EpisodeVideo(Schema):
    """An animation of one episode."""

    picture: EncodedImage
    # The agents' names, and the episode's outcome.
    title: str
    outcome: str


class AgentEvaluation(Schema):
    """One agent under one condition."""

    returns: SeedEstimate
    # The fraction of episodes that ended in the environment's failure state.
    failures: float | None
    # The certificate's bound on the Q-value lost, as a mean over decisions.
    value_lost: float


class CarrlComparison(Schema):
    """CARRL against the plain DQN. Each seed uses the defence radius that did best on the other seeds."""

    attack_radius: NonNegativeFloat
    defence_radii: Annotated[list[NonNegativeFloat], Field(min_length=2)]
    plain: SeedEstimate
    carrl: SeedEstimate
    gain: SeedEstimate
    # The return at those defence radii with unperturbed observations.
    undisturbed: SeedEstimate


class CarrlRecord(FingerprintedRecord):
    OUTPUT_PATTERNS = ("policy-*.safetensors",)

    kind: Literal["rl-carrl"] = "rl-carrl"
    environment: str
    # A description of the observation values that the radii apply to.
    uncertain: str
    # What `AgentEvaluation.failures` counts.
    failure: str | None
    # The radius multiplier of each observation value. None if it is uniform.
    scale: list[float] | None
    attack: str
    method: str
    seed: int
    seeds: PositiveInt
    episodes: PositiveInt
    horizon: PositiveInt
    # The user's policies. Empty if one was trained for each seed, for this many steps.
    policies: list[str]
    training_steps: int | None
    # Both start at 0.
    attack_radii: Annotated[list[NonNegativeFloat], Field(min_length=2)]
    defence_radii: Annotated[list[NonNegativeFloat], Field(min_length=2)]
    # A row for each attack radius, and a column for each defence radius.
    trials: dict[Condition, list[list[AgentEvaluation]]]
    # For each attack radius. Under attack, each seed's return is the lower of direct and adaptive.
    under_attack: list[CarrlComparison]
    under_noise: list[CarrlComparison]
    # CARRL's decisions with the true observation inside its radius, and those whose certificate failed.
    certified: NonNegativeInt
    violations: NonNegativeInt
    # Empty if the environment cannot be rendered.
    clips: list[EpisodeVideo]
    seconds: float

    def iterate_metrics(self) -> Metrics:
        for each in self.under_attack:
            yield f"plain_return/{each.attack_radius:g}", each.plain.mean
            yield f"carrl_return/{each.attack_radius:g}", each.carrl.mean

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        if set(self.trials) != set(get_args(Condition)):
            raise ValueError("a condition is missing")
        row_counts = {*map(len, self.trials.values()), len(self.under_attack), len(self.under_noise)}
        column_counts = {len(row) for grid in self.trials.values() for row in grid}
        if row_counts != {len(self.attack_radii)} or column_counts != {len(self.defence_radii)}:
            raise ValueError("the trials do not match the radii")
        return self


class MatchResult(Schema):
    opponent: Opponent
    mask: Mask
    # The opponent's win rate.
    wins: SeedEstimate
    # Over all seeds.
    endings: dict[GameOutcome, NonNegativeInt]


class AdversaryRecord(FingerprintedRecord):
    OUTPUT_PATTERNS = ("victim-*.safetensors", "adversary-*.safetensors")

    kind: Literal["rl-adversary"] = "rl-adversary"
    joints: NonNegativeInt
    seed: int
    seeds: PositiveInt
    # For each seed and match.
    games: PositiveInt
    # The user's victim. None if one was trained for each seed.
    victim: str | None
    victim_steps: int | None
    adversary_steps: PositiveInt
    matches: list[MatchResult]
    # The adversary's win rate at evenly spaced points of its training.
    learning: Annotated[list[SeedEstimate], Field(min_length=1)]
    clips: list[EpisodeVideo]
    seconds: float

    def iterate_metrics(self) -> Metrics:
        return ((f"win_rate/{match.opponent}/mask_{match.mask}", match.wins.mean) for match in self.matches)

    def get_match(self, opponent: Opponent, mask: Mask = "nothing") -> MatchResult:
        return next(match for match in self.matches if (match.opponent, match.mask) == (opponent, mask))

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        expected = {(opponent, mask) for opponent in get_args(Opponent) for mask in get_args(Mask)}
        if {(match.opponent, match.mask) for match in self.matches} != expected:
            raise ValueError("a match is missing")
        if any(sum(match.endings.values()) != self.seeds * self.games for match in self.matches):
            raise ValueError("the endings do not add up to the games")
        return self
