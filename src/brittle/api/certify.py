"""`brittle.certify` and its results."""

import math
import secrets
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor

from brittle.api import arguments
from brittle.api.base_result import BaseResult
from brittle.api.execution import Output, RunOptions, execute_task
from brittle.api.inputs import open_context, resolve_model
from brittle.api.proofs import build_certifier, validate_certifiable_norms
from brittle.api.scale import parse_scale
from brittle.certifying.certifier import METHOD_SEQUENCES
from brittle.certifying.proof_search import DEFAULT_BRANCHES
from brittle.certifying.smoothing import SmoothedClassifier, is_limited_to_pixel_range
from brittle.core.draws import fork_rng, make_sample_keys
from brittle.core.errors import InputError
from brittle.core.options import validate_choice, validate_integer
from brittle.evaluation.certification.smoothing import SmoothingConfig
from brittle.evaluation.certification.task import BoundsTask, SmoothingTask
from brittle.models import select_device
from brittle.runtime.context import EvaluationContext
from brittle.schemas.certification import CertificationRecord, SmoothingRecord

METHODS = ("auto", *METHOD_SEQUENCES, "smoothing")
RecordT = TypeVar("RecordT", CertificationRecord, SmoothingRecord)


class CertifyResult(BaseResult[RecordT]):
    @cached_property
    def certified(self) -> Tensor:
        """A mask of the images that are correctly classified and certified at every norm's largest radius."""
        return torch.tensor(self.record.certified, dtype=torch.bool)

    @property
    def clean_accuracy(self) -> float:
        """The accuracy of the model itself, without noise."""
        return self.record.clean_accuracy

    @property
    def certified_accuracy(self) -> float:
        return self.record.certified_accuracy

    @property
    def reliable(self) -> bool:
        """False if clean accuracy is near chance, which suggests wrong labels or preprocessing."""
        return self.record.reliable

    @property
    def curves(self) -> dict[str, dict[float, float]]:
        """Certified accuracy by norm and radius."""
        return {
            norm.norm: {point.eps: point.certified_accuracy for point in norm.curve}
            for norm in self.record.norms
        }


class SmoothingResult(CertifyResult[SmoothingRecord]):
    """Its certificates apply to the smoothed classifier, not to the model."""

    @cached_property
    def radius(self) -> Tensor:
        """Each image's certified L2 radius: 0 where the smoothed classifier is incorrect or abstains."""
        return torch.tensor([radius or 0.0 for radius in self.record.radius], dtype=torch.float64)


def certify(
    model: Any,
    data: Any,
    eps: arguments.Eps,
    norm: arguments.Norms | None = None,
    method: str = "auto",
    seed: int = 0,
    *,
    scale: Any = None,
    branches: int | None = None,
    sigma: float | None = None,
    samples: int | None = None,
    alpha: float | None = None,
    clip: bool = False,
    device: str | torch.device = "auto",
    limit: int | None = None,
    size: int | Sequence[int] | None = None,
    batch_size: int | None = None,
    threshold: float | None = None,
    check_pipeline: bool = True,
    out: Output = None,
    overwrite: bool = False,
    time_limit: float | None = None,
    progress: bool | None = None,
    command: str | None = None,
) -> CertifyResult[CertificationRecord] | SmoothingResult:
    """Certify, for as many images as possible, that no perturbation within `eps` changes the prediction.

    Args:
        norm: "linf" or "l2". By default "linf" for bounds and "l2" for smoothing.
        method: The tightest bound to try: "interval", "fast-lin", "crown", "alpha-crown" or
            "branch-and-bound". "auto" is the last, "crown" for a network with only smooth activations, or
            "interval" for a very large one.
            "smoothing" accepts any model, and certifies its smoothed classifier instead.
        scale: Multiplies the radius elementwise: one number per channel, or an array of shape (H, W) or
            (C, H, W). The ball is then ‖perturbation / scale‖ ≤ eps, and a zero fixes its value.
        branches: The maximum number of subdomains that branch and bound evaluates per image and radius.
            By default 512.
        sigma: For smoothing, the standard deviation of the noise. By default 0.25.
        samples: For smoothing, the number of noisy copies per certificate. By default 1,000.
        alpha: For smoothing, the probability that a certificate is incorrect. By default 0.001.
        clip: For smoothing, clip noisy images to [0, 1]. They always are for a model that takes uint8.
        command: Recorded in the result.

    The other arguments are those of `brittle.audit`.

    Raises:
        InputError: For invalid input, or an operation that the bounds do not support.
    """
    arguments.validate_eps_is_not_labels(data, eps)
    is_smoothing = validate_choice("method", method, METHODS) == "smoothing"
    if norm is None:
        norm = "l2" if is_smoothing and not hasattr(eps, "keys") else "linf"
    settings = arguments.build_audit_settings(eps, norm, "standard", seed, False)
    validate_certifiable_norms(settings.budgets)
    for name, value in {"sigma": sigma, "samples": samples, "alpha": alpha, "clip": clip or None}.items():
        if value is not None and not is_smoothing:
            raise InputError(f"`{name}` applies only to smoothing: pass `method='smoothing'`, or omit it.")
    if is_smoothing and scale is not None:
        raise InputError("`scale` applies only to bounds, since smoothing uses isotropic noise: omit it.")
    if branches is not None and method not in ("auto", "branch-and-bound"):
        raise InputError(f"`branches` applies only to branch-and-bound, got `method={method!r}`: omit it.")
    branches = DEFAULT_BRANCHES if branches is None else validate_integer("branches", branches)
    config = SmoothingConfig.build(sigma, samples, alpha, clip)
    options = RunOptions.build(out, overwrite, time_limit, progress, command)
    device, model = select_device(device), resolve_model(model, gradients=not is_smoothing)
    with open_context(
        model, data, device, settings.seed, limit, size, batch_size, threshold, check_pipeline=check_pipeline
    ) as context:
        shape = context.images.shape
        arguments.validate_radii(settings.budgets, shape)
        model_info = context.describe_model(model)
        inputs = context, model_info, context.build_data_info(), settings.budgets, settings.seed
        if is_smoothing:
            config.validate_radii(settings.budgets, math.prod(shape))
            smoothing_task = SmoothingTask(*inputs, _resolve_clip(config, context))
            return execute_task(
                smoothing_task, options, lambda run: SmoothingResult(smoothing_task.build_record(run))
            )
        scale = None if scale is None else parse_scale(scale, shape).to(device)
        task = BoundsTask(*inputs, build_certifier(context, method, branches), scale)
        return execute_task(task, options, lambda run: CertifyResult(task.build_record(run)))


def _resolve_clip(config: SmoothingConfig, context: EvaluationContext) -> SmoothingConfig:
    """Enable `clip` for a model that cannot receive values outside [0, 1]."""
    with fork_rng(context.device, 0):
        is_limited = is_limited_to_pixel_range(context.classifier, context.sample_images, context.batching)
    return replace(config, clip=config.clip or is_limited)


def predict_smoothed(
    model: Any,
    images: Any,
    sigma: float = SmoothingConfig.sigma,
    samples: int = SmoothingConfig.samples,
    alpha: float = SmoothingConfig.alpha,
    *,
    clip: bool = False,
    seed: int | None = None,
    device: str | torch.device = "auto",
    batch_size: int | None = None,
    threshold: float | None = None,
) -> Tensor:
    """Return the smoothed classifier's prediction for each image, or -1 where it abstains.

    This is the classifier that `certify(method="smoothing")` certifies, given the same `sigma` and `clip`.
    Without a `seed` the noise is unpredictable, since noise known to an attacker would void the certificates.
    """
    config = SmoothingConfig.build(sigma, samples, alpha, clip)
    seed = secrets.randbits(63) if seed is None else validate_integer("seed", seed)
    device, model = select_device(device), resolve_model(model, gradients=False)
    predictions: list[int] = []
    with (
        open_context(model, images, device, 0, None, None, batch_size, threshold) as context,
        fork_rng(device, seed),
    ):
        config = _resolve_clip(config, context)
        smoothed = SmoothedClassifier(context.classifier, context.batching, **asdict(config))
        for indices in context.shard_ranges:
            x, _, positions = context.read_batch(indices)
            predictions += smoothed.predict(x, make_sample_keys(seed, positions))
    return torch.tensor(predictions)
