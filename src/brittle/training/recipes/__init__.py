"""Training recipes. To add one, define its class in this package and register it in `RECIPES`."""

from brittle.training.recipes.adversarial import FGSM, PGD, Fast, Patched, Trades
from brittle.training.recipes.auxiliary import Fortified, GanDef
from brittle.training.recipes.base import Adversarial, Phase, Recipe
from brittle.training.recipes.baselines import Distillation, Standard
from brittle.training.recipes.encoders import Fare
from brittle.training.recipes.neuroscience import AnalysisBySynthesis, Topographic, VOneNet

RECIPES: dict[str, type[Recipe]] = {
    "standard": Standard,
    "fgsm": FGSM,
    "fast": Fast,
    "pgd": PGD,
    "trades": Trades,
    "fare": Fare,
    "gandef": GanDef,
    "patch": Patched,
    "distillation": Distillation,
    "fortified": Fortified,
    "vonenet": VOneNet,
    "topographic": Topographic,
    "synthesis": AnalysisBySynthesis,
}
# By task.
DEFAULT_RECIPES = {"classification": "fast", "multilabel": "fast", "verification": "fare"}

__all__ = [
    "DEFAULT_RECIPES",
    "FGSM",
    "PGD",
    "RECIPES",
    "Adversarial",
    "Fast",
    "Phase",
    "Recipe",
    "Standard",
    "Trades",
]
