"""An attack with its budget, validated before the model runs."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from brittle import attacks, transfer
from brittle.attacks.base import NamedAttack, get_options
from brittle.core.errors import InputError
from brittle.core.norms import Norm
from brittle.core.options import validate_choice
from brittle.core.record import Access
from brittle.core.scaled_ball import ScaledLpBall
from brittle.core.threat import LpBall, QuantizedLpBall

MAX_SHORT_ATTACK_STEPS = 20
BLACK_BOX_HINT = "use brittle audit, or a black-box attack such as square or label-only"


def get_attack_registry() -> dict[str, Any]:
    """Return the class of every Lp attack, keyed by its name on the command line."""
    return attacks.ATTACKS | transfer.ATTACKS


def find_attack_class(name: str, registry: dict[str, Any]) -> Any:
    key = name.strip().lower().replace("_", "-").replace("color", "colour")
    return registry[validate_choice("attack", key, registry, "see brittle attack --list")]


def instantiate_attack(attack: object, registry: dict[str, Any]) -> Any:
    """Return an instance for `attack`, which is an instance, a class or a key of `registry`."""
    attack = find_attack_class(attack, registry) if isinstance(attack, str) else attack
    return attack() if isinstance(attack, type) and hasattr(attack, "access") else attack


def resolve_attack(attack: object) -> NamedAttack:
    attack = instantiate_attack(attack, get_attack_registry())
    if not (isinstance(attack, NamedAttack) and hasattr(attack, "search")):
        raise InputError(
            f"An object of type {type(attack).__name__} is not an attack within a norm: "
            "pass one such as brittle.attacks.PGD(steps=40)."
        )
    return attack


@dataclass(frozen=True)
class AttackConfig:
    attack: Any
    norm: Norm
    # None only for a minimum-norm attack.
    eps: float | None
    seed: int = 0
    eight_bit: bool = False
    targeted: bool = False
    has_surrogates: bool = False
    # The factors of the radius, on the model's device.
    scale: Tensor | None = None

    def __post_init__(self) -> None:
        attack, name = self.attack, self.name
        if self.norm.name not in attack.norms:
            raise InputError(
                f"{name} has no {self.norm.symbol} form: set `norm` to {' or '.join(attack.norms)}, "
                "or choose another attack from brittle attack --list."
            )
        if self.eps is None and not attack.minimises:
            raise InputError(
                f"{name} searches within a budget: pass `eps`, or use min-distance, which needs none."
            )
        if self.targeted and not attack.targetable:
            raise InputError(f"{name} has no targeted form: omit `target`, or choose another attack.")
        if self.eight_bit and attack.minimises:
            raise InputError(
                f"{name} cannot keep to 8-bit values: omit `eight_bit`, or use an attack such as pgd."
            )
        if isinstance(attack, transfer.Transfer):
            if not self.has_surrogates:
                raise InputError(f"{name} crafts its examples on another model: pass `surrogates`.")
        elif self.is_guided:
            if self.eps is None:
                raise InputError(f"{name} uses `surrogates` only within a budget: pass `eps`.")
        elif self.has_surrogates and (attack.minimises or attack.access != "gradients"):
            raise InputError(
                f"{name} cannot use a surrogate: omit `surrogates`, or use transfer, pgd, square or rays."
            )

    @property
    def name(self) -> str:
        attack_class = type(self.attack)
        return next(
            (name for name, cls in get_attack_registry().items() if cls is attack_class),
            attack_class.__name__,
        )

    @property
    def is_guided(self) -> bool:
        """Whether the surrogates are priors of a query attack."""
        access = self.attack.access
        return self.has_surrogates and access == ("labels" if self.attack.minimises else "scores")

    @property
    def uses_transfer(self) -> bool:
        return (self.has_surrogates and not self.is_guided) or isinstance(self.attack, transfer.Substitute)

    @property
    def access(self) -> Access:
        """The access to the victim model that the attack uses."""
        return "labels" if self.uses_transfer else self.attack.access

    @property
    def threat_model(self) -> LpBall:
        assert self.eps is not None
        if self.scale is not None:
            return ScaledLpBall(self.norm, self.eps, self.scale, self.eight_bit)
        return (QuantizedLpBall if self.eight_bit else LpBall)(self.norm, self.eps)

    @property
    def estimated_step_count(self) -> int:
        """The approximate maximum number of steps per image."""
        options = get_options(self.attack)
        counts = [count for name in ("steps", "queries") if isinstance(count := options.get(name), int)]
        if not self.attack.minimises:
            return counts[0] if counts else 1
        round_count = options.get("rounds")
        return (counts[0] if counts else 100) * (round_count if isinstance(round_count, int) else 1)

    @property
    def is_short(self) -> bool:
        """Whether a full inspection of the model would cost more than the attack."""
        has_few_steps = self.estimated_step_count <= MAX_SHORT_ATTACK_STEPS
        return has_few_steps and not self.attack.minimises and self.attack.access != "scores"

    @property
    def requires_exact_gradients(self) -> bool:
        """False for `MinDistance`, which approximates a gradient that is missing or zero."""
        return self.access == "gradients" and not isinstance(self.attack, attacks.MinDistance)
