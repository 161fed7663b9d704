"""`brittle.attack` and `brittle.min_distance`."""

from collections.abc import Sequence
from dataclasses import fields, replace
from functools import partial
from typing import Any

import torch

from brittle import attacks, physical
from brittle.api import arguments
from brittle.api.attack_result import AttackResult
from brittle.api.execution import Output, RunOptions
from brittle.api.inputs import open_context, resolve_model, resolve_targets, validate_eight_bit_images
from brittle.api.physical_result import PhysicalResult
from brittle.api.scale import build_scale_info
from brittle.api.service import open_execution
from brittle.api.surrogates import open_surrogates, resolve_models
from brittle.api.tasks import TaskRequest, parse_task_name
from brittle.api.tasks.enrolment import open_enrolment
from brittle.api.tasks.hiding import open_hiding
from brittle.core.errors import InputError
from brittle.core.norms import NORMS
from brittle.core.options import validate_integer
from brittle.evaluation.attack.config import (
    AttackConfig,
    get_attack_registry,
    instantiate_attack,
    resolve_attack,
)
from brittle.evaluation.attack.task import AttackTask
from brittle.evaluation.physical.task import PhysicalAttackTask, get_physical_attack_name
from brittle.models import select_device
from brittle.physical.eyeglasses import EyeglassesAttack
from brittle.physical.patch import UniversalPatchAttack
from brittle.runtime.context import EvaluationContext
from brittle.schemas.base import Budget


def attack(
    model: Any,
    data: Any,
    attack: Any,
    eps: float | str | None = None,
    norm: str | None = None,
    seed: int = 0,
    *,
    task: str | None = None,
    target: arguments.Target = None,
    scale: Any = None,
    surrogates: Any = None,
    eight_bit: bool = False,
    device: str | torch.device = "auto",
    limit: int | None = None,
    size: int | Sequence[int] | None = None,
    batch_size: int | None = None,
    threshold: float | None = None,
    false_accept_rate: float | None = None,
    check_pipeline: bool = True,
    out: Output = None,
    overwrite: bool = False,
    time_limit: float | None = None,
    progress: bool | None = None,
) -> Any:
    """Run one named attack on every image. To measure robust accuracy, use `brittle.audit`.

    Args:
        attack: An attack such as `brittle.attacks.PGD(steps=40)` or `brittle.physical.Patch(area=0.05)`,
            or a name from `brittle attack --list`.
        eps: The budget. A minimum-norm attack needs none, and with one stops each image within it.
        norm: "linf", "l2", "l1" or "l0". By default, the first that the attack supports.
        task: "verification" for eyeglasses against an embedding model, with `data` by identity.
            "object-detection" for a patch that hides the class `target` from a detector.
        target: The class to reach, as an index or a name, or one index per image of `data`.
        surrogates: One or several models on which to craft the examples. `model` then only verifies them.
            A query attack uses them as priors instead.

    The other arguments are those of `brittle.audit`.

    Returns:
        An `AttackResult`, or a `PhysicalResult` for an attack from `brittle.physical`.

    Raises:
        InputError: For invalid input, and if `model` lacks the access that the attack requires.
    """
    options = RunOptions.build(out, overwrite, time_limit, progress)
    surrogates, attack = resolve_models(surrogates), instantiate_attack(attack, get_all_attacks())
    seed, config = validate_integer("seed", seed, 0), None
    if isinstance(attack, physical.PhysicalAttack):
        attack = _apply_lp_budget(attack, eps, norm, bool(surrogates))
    else:
        config = build_attack_config(attack, eps, norm, seed, eight_bit, target is not None, bool(surrogates))
    if scale is not None and (config is None or config.attack.minimises):
        raise InputError("Only attacks that search within `eps`, such as pgd, keep to a scale: omit `scale`.")
    task = "classification" if task is None else parse_task_name(task, data)
    device, model = select_device(device), resolve_model(model, task=task)
    task_options = {"threshold": threshold, "false_accept_rate": false_accept_rate}
    request = TaskRequest(
        str(task), model, data, device, seed, limit, size, batch_size, None, False, task_options, False
    )
    if task != "classification":
        return _attack_task(request, attack, target, options)
    request.validate_options("threshold")
    is_short = bool(config and config.is_short)
    with (
        open_execution(model, options) as execute_task,
        open_context(
            model,
            data,
            device,
            seed,
            limit,
            size,
            batch_size,
            threshold,
            is_short,
            check_pipeline=check_pipeline,
        ) as context,
    ):
        targets = None if target is None else resolve_targets(target, context)
        if config is None:
            physical_task = PhysicalAttackTask(context, model, attack, seed, targets)
            return execute_task(physical_task, partial(PhysicalResult.from_run, physical_task))
        validate_budget(config, context)
        if info := build_scale_info(scale, context.images.shape, [config.norm.name], config.eight_bit):
            config = replace(config, scale=torch.from_numpy(info.to_array()).to(device))
        with open_surrogates(surrogates, context) as prepared:
            attack_task = AttackTask(context, model, config, targets, *prepared)
            is_saved_now = options.has_directory or bool(context.classifier.meter)
            if is_saved_now:
                # Now, so that the passes of the fingerprint are counted below.
                attack_task.get_fingerprint()
            setup_query_count = context.classifier.count_queries()
            return execute_task(
                attack_task,
                lambda run: AttackResult.from_run(
                    attack_task, run, threshold, is_saved_now, setup_query_count
                ),
            )


def _attack_task(request: TaskRequest, attack: Any, target: arguments.Target, options: RunOptions) -> Any:
    """Run a physical attack on a model that is not a classifier."""
    if request.task == "object-detection" and issubclass(type(attack), UniversalPatchAttack):
        with (
            open_execution(request.model, options) as execute_task,
            open_hiding(request, target) as (context, goal, boxes),
        ):
            task = PhysicalAttackTask(
                context, request.model, attack, request.seed, None, hiding=goal, boxes=boxes
            )
            return execute_task(task, partial(PhysicalResult.from_run, task))
    if request.task != "verification" or not issubclass(type(attack), EyeglassesAttack):
        raise InputError(
            f"This attack does not support `task='{request.task}'`: only eyeglasses attack a verification "
            "model, and only patches an object detector. For perturbations within a norm, use brittle audit."
        )
    with (
        open_execution(request.model, options) as execute_task,
        open_enrolment(request) as (context, threshold),
    ):
        # The last class is no identity.
        identities = replace(
            context,
            classifier=replace(context.classifier, class_count=context.classifier.class_count - 1),
            class_names=(context.class_names or [])[:-1],
        )
        targets = None if target is None else resolve_targets(target, identities)
        task = PhysicalAttackTask(context, request.model, attack, request.seed, targets, threshold)
        return execute_task(task, partial(PhysicalResult.from_run, task))


def min_distance(
    model: Any, data: Any, norm: str = "l2", seed: int = 0, *, steps: int | None = None, **options: Any
) -> AttackResult:
    """Find the smallest adversarial perturbation of each image, which gives the accuracy at every radius.

    More `steps` find slightly smaller perturbations. L0 counts channel values, not pixels. The other
    keywords are those of `brittle.attack`.
    """
    search = attacks.MinDistance() if steps is None else attacks.MinDistance(steps=steps)
    return attack(model, data, search, norm=norm, seed=seed, **options)


def get_all_attacks() -> dict[str, Any]:
    return get_attack_registry() | physical.ATTACKS


def build_attack_config(
    attack: Any,
    eps: float | str | None,
    norm: str | None,
    seed: int,
    eight_bit: bool = False,
    targeted: bool = False,
    has_surrogates: bool = False,
) -> AttackConfig:
    """Validate the arguments that depend on neither the model nor the data."""
    attack = resolve_attack(instantiate_attack(attack, get_all_attacks()))
    norm = arguments.parse_norm(attack.norms[0] if norm is None else norm)
    radius = None if eps is None else arguments.parse_eps(eps, norm, eight_bit)
    seed = validate_integer("seed", seed, 0)
    return AttackConfig(attack, NORMS[norm], radius, seed, bool(eight_bit), targeted, has_surrogates)


def validate_budget(config: AttackConfig, context: EvaluationContext) -> None:
    if config.eps is not None:
        arguments.validate_radii([Budget(norm=config.norm.name, eps=[config.eps])], context.images.shape)
    if config.eight_bit:
        validate_eight_bit_images(context)


def _apply_lp_budget(attack: Any, eps: float | str | None, norm: str | None, has_surrogates: bool) -> Any:
    """Return the physical `attack` with an additional Lp perturbation, if `eps` or `norm` asks for one."""
    name = get_physical_attack_name(attack)
    if has_surrogates:
        raise InputError(f"{name} cannot use a surrogate: omit `surrogates`.")
    if eps is None and norm is None:
        return attack
    if "eps" not in {field.name for field in fields(attack)}:
        raise InputError(
            f"{name} takes no `eps` or `norm`, since its own options bound the perturbation: "
            "omit them, and see brittle attack --list."
        )
    if eps is None and attack.eps is None:
        raise InputError(f"{name} uses `norm` only for additional noise: pass `eps` too, or omit `norm`.")
    norm = arguments.parse_norm(attack.norm if norm is None else norm)
    radius = arguments.parse_eps(attack.eps if eps is None else eps, norm, eight_bit=True)
    return replace(attack, eps=radius or None, norm=norm)
