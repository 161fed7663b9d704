"""`brittle.audit`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch

from brittle.api import arguments
from brittle.api.execution import Output, RunOptions
from brittle.api.inputs import resolve_model, validate_eight_bit_images
from brittle.api.proofs import (
    BRANCHES_BY_EFFORT,
    build_certifier,
    certify_audit_shard,
    validate_certifiable_norms,
)
from brittle.api.result import Result, add_setup_queries
from brittle.api.scale import build_scale_info
from brittle.api.service import open_execution
from brittle.api.surrogates import prepare_surrogates, resolve_models
from brittle.api.tasks import TASKS, TaskRequest, infer_task, parse_task_name, validate_task_settings
from brittle.core.classifier import Classifier
from brittle.core.errors import InputError
from brittle.core.options import validate_integer
from brittle.core.record import Access
from brittle.evaluation.audit.task import AuditShard, AuditTask, iterate_adversarial_images
from brittle.evaluation.certification.bounds import build_proofs
from brittle.evaluation.examples import ExampleExport, get_array_shape
from brittle.evaluation.snapshot import ModelSnapshot
from brittle.evaluation.tasks.graded import GradedTask
from brittle.models import restrict_access, select_device
from brittle.models.search.network import share_network
from brittle.runtime.context import EvaluationContext
from brittle.runtime.task import TaskRun
from brittle.schemas.audit import AuditSettings, Effort


def audit(
    model: Any,
    data: Any,
    eps: arguments.Eps,
    norm: arguments.Norms = "linf",
    effort: Effort = "standard",
    seed: int = 0,
    *,
    task: str | None = None,
    target: arguments.Target = None,
    top_k: int | None = None,
    scale: Any = None,
    eight_bit: bool = False,
    certify: bool = False,
    access: Access = "gradients",
    queries: int | None = None,
    surrogates: Sequence[Any] = (),
    device: str | torch.device = "auto",
    limit: int | None = None,
    size: int | Sequence[int] | None = None,
    batch_size: int | None = None,
    adaptation_batch_size: int | None = None,
    threshold: float | Sequence[float] | Mapping[str, float] | None = None,
    false_accept_rate: float | None = None,
    check_pipeline: bool = True,
    out: Output = None,
    overwrite: bool = False,
    time_limit: float | None = None,
    progress: bool | None = None,
) -> Result:
    """Measure how many images `model` still gets right when an attacker may change each by `eps`.

    Args:
        model: A module or callable on float NCHW images in [0, 1], what `load_model` takes, or a guard.
        data: `(x, y)`, images alone, a Dataset, a DataLoader, or what `load_data` takes or returns.
        eps: A radius, a list of radii for a curve, or `{"linf": 8 / 255, "l2": [0.25, 0.5]}`.
        norm: "linf", "l2", "l1", or "l0" to count changed channel values.
            A list of norms takes a list of as many `eps`.
        effort: "quick", "standard", "thorough", or "autoattack" for the published recipe.
        seed: Seeds every random number, and decides which images a `limit` takes.
        task: "classification", "multilabel", "verification", "segmentation" or "object-detection".
            By default, what the model and data imply.
        target: Count only attacks that reach this class, given by index or name; or one class for each image.
            For "multilabel", the labels that count.
        top_k: An image is correct while its label is among this many classes with the highest scores.
        scale: Multiplies the radius: one number per channel, or a mask or array of shape (H, W) or (C, H, W).
        eight_bit: Allow only changes that an 8-bit image file can hold.
        certify: Also certify as many images as possible, which gives a lower bound as well.
        access: What the attacker can see of the model: "gradients", "scores" or "labels".
        queries: The maximum for gradient-free attacks, for each image and radius.
        surrogates: Differentiable models with the same classes, from which examples are transferred.
        device: "auto", "cpu", "cuda" or "mps".
        limit: Audit only this many images: the first, or a sample of all classes if they are sorted by class.
        size: The side, or height and width, to which image files are resized and cropped.
        batch_size: Chosen automatically by default. It shrinks when memory runs out.
        adaptation_batch_size: For a model that adapts to its batch, the batch size in deployment (16).
        threshold: For a model with one output, the probability above which it means class 1.
            For "multilabel", that of all labels, or of each in order or by name (0.5).
            For "verification", a cosine similarity.
            For "object-detection", the score above which a detection counts (0.5).
        false_accept_rate: For "verification" without `threshold`: the rate to calibrate it to (0.01).
        check_pipeline: Refuse to run if other preprocessing or another class order is more accurate.
        out: A directory to save into while the audit runs. The same call resumes from it.
        overwrite: Replace the run that `out` holds, instead of refusing it or returning its result.
        time_limit: Seconds of work after which to stop and report the finished images.
        progress: Whether to show progress on standard error. By default, only in a terminal.

    Raises:
        InputError: For bad input, with the cause and the fix.
    """
    arguments.validate_eps_is_not_labels(data, eps)
    settings = arguments.build_audit_settings(eps, norm, effort, seed, eight_bit, certify)
    settings = arguments.apply_access(settings, access, queries)
    if settings.certify:
        validate_certifiable_norms(settings.budgets)
    if adaptation_batch_size is not None:
        adaptation_batch_size = validate_integer("adaptation_batch_size", adaptation_batch_size, 2)
    options = RunOptions.build(out, overwrite, time_limit, progress)
    task_name = parse_task_name(task, data)
    device, model = select_device(device), resolve_model(model, access == "gradients", task_name)
    task_name, data = (task_name, data) if task_name else infer_task(model, data)
    request = TaskRequest(
        task_name, model, data, device, settings.seed, limit, size, batch_size, adaptation_batch_size,
        check_pipeline,
        {"target": target, "top_k": top_k, "threshold": threshold, "false_accept_rate": false_accept_rate},
    )  # fmt: skip
    surrogates = resolve_models(surrogates)
    validate_task_settings(request, settings, bool(surrogates))
    with (
        open_execution(model, options) as execute_task,
        TASKS[task_name](request) as (context, vision_task, task_settings),
        prepare_surrogates(surrogates, context) as (classifiers, fingerprints),
    ):
        context = replace(context, criterion=vision_task.criterion if vision_task else None)
        update = {"task": task_name, "surrogates": fingerprints, **task_settings}
        settings = _apply_scale(settings.model_copy(update=update), scale, context)
        if adaptation_batch_size := context.classifier.adaptation_batch_size:
            if certify:
                raise InputError("A model that adapts to its batch cannot be certified: drop `certify`.")
            settings = settings.model_copy(update={"adaptation_batch_size": adaptation_batch_size})
        audit_task = replace(_build_task(model, context, settings, classifiers), vision_task=vision_task)
        # The snapshot lets the PNG export wait for `save`, which a run with a directory calls at once.
        take_snapshot = partial(
            ModelSnapshot, model, context, request.options["threshold"], audit_task.model.fingerprint
        )
        exports_now = (
            options.has_directory or adaptation_batch_size or context.classifier.meter or vision_task
        )
        return execute_task(
            audit_task,
            partial(
                _build_result,
                audit_task,
                context.classifier.count_queries(),
                None if exports_now else take_snapshot,
            ),
        )


def _apply_scale(settings: AuditSettings, scale: Any, context: EvaluationContext) -> AuditSettings:
    norms = [budget.norm for budget in settings.budgets]
    if (info := build_scale_info(scale, context.images.shape, norms, settings.eight_bit)) is None:
        return settings
    if settings.certify:
        raise InputError("An audit cannot certify with `scale`: omit `certify`, and run brittle certify too.")
    if settings.effort == "autoattack":
        raise InputError("AutoAttack has no published recipe with `scale`: pass `effort='standard'`.")
    if settings.access == "labels" or not context.classifier.has_access("scores"):
        raise InputError("The label-only attacks cannot keep to `scale`: omit it, or give them scores.")
    return settings.model_copy(update={"scale": info})


def _build_task(
    model: Any, context: EvaluationContext, settings: AuditSettings, surrogates: tuple[Classifier, ...]
) -> AuditTask:
    """Validate `settings` against the model and the data."""
    attacked = replace(restrict_access(context.classifier, settings.access), surrogates=surrogates)
    if context.criterion and settings.access == "labels":
        # A task's decision is not the argmax. The label-only attacks read only the criterion's verdict.
        attacked = replace(
            restrict_access(context.classifier, "scores"), access="labels", surrogates=surrogates
        )
    if settings.effort == "autoattack" and not attacked.differentiable:
        raise InputError(
            "AutoAttack needs gradients, which this model or `access` does not give: "
            "pass `effort='standard'` or `effort='thorough'`."
        )
    arguments.validate_radii(settings.budgets, context.images.shape)
    if settings.eight_bit:
        validate_eight_bit_images(context)
    model_info = context.describe_model(model)
    attacked = share_network(attacked, model, context.sample_images[:1])
    task = AuditTask(replace(context, classifier=attacked), settings, model_info, context.build_data_info())
    if settings.access == "gradients":
        task = replace(task, checked_logits=context.checked_logits)
    if not settings.certify:
        return task
    # From the unrestricted classifier, since certificates hold whatever the attacker can see.
    certifier = build_certifier(context, "auto", BRANCHES_BY_EFFORT[settings.effort])
    return replace(
        task,
        certify_shard=partial(certify_audit_shard, certifier, settings),
        combine_certificates=partial(build_proofs, certifier, settings.budgets),
    )


def _build_result(
    task: AuditTask,
    setup_query_count: int,
    take_snapshot: Callable[[], ModelSnapshot] | None,
    run: TaskRun[AuditShard],
) -> Result:
    record, context = add_setup_queries(task.build_record(run), setup_query_count), task.context
    shape, iterate_images = get_array_shape(record), partial(iterate_adversarial_images, run)
    if isinstance(task.vision_task, GradedTask):
        # Previews replace the PNG files, since no single verdict on an image could verify one.
        initial_count = context.classifier.count_queries()
        record = task.vision_task.add_previews(record, context, iterate_images())
        record = add_setup_queries(record, context.classifier.count_queries() - initial_count)
        return Result(lambda: record, shape, iterate_images, lambda: ExampleExport([], {}))
    selection = task.select_examples(run, record)
    if take_snapshot and selection.pairs and (snapshot := take_snapshot()).has_copy:
        return Result(
            lambda: record, shape, iterate_images, cache(partial(snapshot.export_examples, selection))
        )
    # Now, while the model is still the one that was audited.
    export = selection.export(context.classifier, context.device, context.batching, context.criterion)
    record = add_setup_queries(record, export.query_count)
    return Result(lambda: record, shape, iterate_images, lambda: replace(export, query_count=0))
