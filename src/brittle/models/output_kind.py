"""Outputs that are not the scores of mutually exclusive classes: embeddings and independent sigmoids."""

from collections.abc import Collection
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from brittle.core.classifier import Classifier, OutputKind
from brittle.core.errors import InputError
from brittle.models.call_signature import ModelCall
from brittle.models.guards import unwrap_guards
from brittle.models.loaded import LoadedModel
from brittle.models.logits import LogitConversion
from brittle.models.wrappers import unwrap_module

# The attributes that torchvision, timm and transformers use for the classification layer.
_HEAD_NAMES = ("fc", "head", "heads", "classifier", "classif", "last_linear")
_TASKS_BY_CLASS_MARKER = {
    "ForSemanticSegmentation": "segmentation",
    "ForObjectDetection": "object-detection",
    "OnnxListDetector": "object-detection",
    "OnnxQueryDetector": "object-detection",
    "torchvision.models.segmentation.": "segmentation",
    "torchvision.models.detection.": "object-detection",
}
# Large enough for bfloat16.
_UNIT_NORM_TOLERANCE = 1e-2
_MIN_FEATURE_COUNT = 32


def validate_problem_type(modules: Collection[nn.Module], column_count: int) -> None:
    """Raise if a transformers model with `column_count` outputs declares another task than single-label."""
    for module in modules:
        config = vars(module).get("config")
        problem_type = getattr(config, "problem_type", None)
        is_other_task = problem_type == "regression" or (
            problem_type == "multi_label_classification" and column_count > 1
        )
        # With another output count, the module is a backbone, or one of its labels was selected.
        if is_other_task and getattr(config, "num_labels", None) == column_count:
            raise InputError(
                f"The model's config has problem_type={problem_type!r}, so its outputs are not single-label "
                "classes: if its prediction is the largest output, set problem_type to "
                "'single_label_classification'."
            )


def find_architecture_task(class_name: str) -> str | None:
    """Return the task of a transformers or torchvision class for segmentation or object detection."""
    return next((task for marker, task in _TASKS_BY_CLASS_MARKER.items() if marker in class_name), None)


def get_declared_task(model: object) -> str | None:
    """Return the task other than classification that the config of the network in `model` declares."""
    network: object = unwrap_module(unwrap_guards(model)[0])
    # Not deeper, where it could be the backbone of a classifier.
    network = network.network if isinstance(network, LoadedModel) else network
    if task := find_architecture_task(f"{type(network).__module__}.{type(network).__name__}"):
        return task
    # A model from `brittle train` stores its task.
    if (task := getattr(getattr(network, "blueprint", None), "task", None)) in ("multilabel", "verification"):
        return task
    config = vars(network).get("config") if isinstance(network, nn.Module) else None
    is_multi_label = getattr(config, "problem_type", None) == "multi_label_classification"
    return "multilabel" if is_multi_label and getattr(config, "num_labels", 0) > 1 else None


def infer_output_kind(
    call: ModelCall, images: Tensor, modules: Collection[nn.Module], conversion: LogitConversion
) -> OutputKind:
    scores = call.test_scores.float()
    if call.column_count == 1:
        return "classes"
    if conversion.activation and conversion.activation.is_sigmoid:
        return "sigmoids"
    # A saturated softmax has unit norm too.
    has_unit_norm = ((scores.norm(dim=1) - 1).abs() < _UNIT_NORM_TOLERANCE) & (
        scores.abs().sum(1) > 1 + 10 * _UNIT_NORM_TOLERANCE
    )
    is_embedding = (
        has_unit_norm.all() or _are_relu_features(scores) or _has_removed_head(call, images, modules)
    )
    return "embedding" if is_embedding else "classes"


def _are_relu_features(scores: Tensor) -> bool:
    """Return whether `scores` are the output of a wide ReLU layer, and not probabilities or vote counts."""
    totals = scores.sum(1)
    return bool(
        scores.shape[1] >= _MIN_FEATURE_COUNT
        and (scores.amin(1) == 0).all()
        and not scores.equal(scores.round())
        and (totals > 1 + _UNIT_NORM_TOLERANCE).all()
        and not torch.allclose(totals, totals.mean(), rtol=_UNIT_NORM_TOLERANCE)
    )


def _has_removed_head(call: ModelCall, images: Tensor, modules: Collection[nn.Module]) -> bool:
    """Return whether the scores are the output of a classification layer that was replaced by an identity."""
    heads = [module._modules[name] for module in modules for name in _HEAD_NAMES if name in module._modules]
    heads = [head[-1] if isinstance(head, nn.Sequential) and len(head) else head for head in heads]
    if not (identities := [head for head in heads if isinstance(head, nn.Identity)]):
        return False
    outputs: list[Tensor] = []
    with ExitStack() as stack:
        for identity in identities:
            stack.enter_context(identity.register_forward_hook(lambda _, __, output: outputs.append(output)))
        scores = call(call.select_batch(images).clone())
    return any(isinstance(output, Tensor) and output.flatten().equal(scores.flatten()) for output in outputs)


def validate_single_label_outputs(classifier: Classifier, images: Tensor, labels: Tensor | None) -> None:
    """Raise for an embedding or independent sigmoids, unless they behave like classes on labelled data.

    That exception covers one-versus-rest classifiers and normalised logits. `labels` are those of all data.
    """
    if classifier.output_kind == "classes":
        return
    with torch.no_grad():
        logits = classifier.compute_logits(images.clone())
    if classifier.output_kind == "sigmoids":
        if labels is None or ((logits > 0).sum(1) > 1).float().mean() > 0.25:
            raise InputError(
                f"The model returns {classifier.class_count} independent sigmoids (multi-label), not "
                "single-label classes: audit it with `task='multilabel'`, evaluate one label with "
                "lambda x: model(x)[:, index], or return the logits if the prediction is the largest output."
            )
    elif labels is None or (logits.argmax(1) > int(labels.max())).float().mean() > 0.5:
        raise InputError(
            f"The model returns an embedding of {classifier.class_count} values, not class scores: pass "
            "`task='verification'`, or add a classification layer."
        )
