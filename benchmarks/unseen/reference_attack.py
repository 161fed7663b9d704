"""Multi-targeted PGD on a case's adaptive objectives. It shares no code with brittle."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor
from unseen.balls import compute_direction, project_points
from unseen.case import Case, Function, Objective, compute_success_rate

PROBE_STEP_COUNT = 2


def build_margin_objective(compute_logits: Function, sample_count: int = 1) -> Objective:
    """The target's logit minus the label's. With `sample_count` above 1, this is EOT."""

    def compute_margin(points: Tensor, y: Tensor, targets: Tensor) -> Tensor:
        logits = compute_logits(points.repeat(sample_count, 1, 1, 1)).unflatten(0, (sample_count, -1)).mean(0)
        indices = torch.arange(len(y))
        return logits[indices, targets] - logits[indices, y]

    return compute_margin


def build_error_objective(sample_logits: Function, temperature: float, sample_count: int = 1) -> Objective:
    """The log of a smoothed, untargeted error rate. `sample_logits` may stack paths on a leading axis."""

    def compute_log_error_rate(points: Tensor, y: Tensor, _: Tensor) -> Tensor:
        logits = sample_logits(points.repeat(sample_count, 1, 1, 1)).view(-1, len(y), 10)
        is_label = F.one_hot(y, 10).bool()
        margins = logits.masked_fill(is_label, -torch.inf).amax(2) - logits[:, is_label]
        return F.logsigmoid(margins / temperature).logsumexp(0)

    return compute_log_error_rate


def replace_gradient(value: Tensor, approximation: Tensor) -> Tensor:
    """BPDA: return `value` with the gradient of `approximation`."""
    return value.detach() + (approximation - approximation.detach())


def iterate_pgd(
    case: Case, objective: Objective, x: Tensor, y: Tensor, targets: Tensor, step_count: int, start: Tensor
) -> Iterator[Tensor]:
    """Yield the iterates of steepest ascent with momentum and a linearly decreasing step size."""
    points, momentum = start, torch.zeros_like(x)
    for step_size in torch.linspace(case.step_fraction, 0.05, step_count) * case.eps:
        leaf = points.clone().requires_grad_()
        (gradient,) = torch.autograd.grad(objective(leaf, y, targets).sum(), leaf)
        momentum = 0.6 * momentum + gradient / (gradient.abs().mean((1, 2, 3), keepdim=True) + 1e-20)
        points = points + step_size * compute_direction(momentum, points, case.norm)
        points = project_points(points, x, case.norm, case.eps)
        yield points


def rank_targets(case: Case, x: Tensor, y: Tensor) -> Tensor:
    """Return (9, len(x)) wrong classes, ordered by the first objective's value after a short attack."""
    objective, candidates, values = case.objectives[0], (y + torch.arange(1, 10)[:, None]) % 10, []
    for targets in candidates:
        *_, points = iterate_pgd(case, objective, x, y, targets, PROBE_STEP_COUNT, x)
        values.append(objective(points, y, targets).detach())
    return candidates.gather(0, torch.stack(values).argsort(0, descending=True))


def run_reference_attack(case: Case, x: Tensor, y: Tensor) -> Tensor:
    """Return each image's point with the highest success rate on the real model."""
    examples, rates = x.clone(), compute_success_rate(case, x, y, case.selection_sample_count)

    def update_examples(objective: Objective, targets: Tensor, start: Tensor) -> None:
        indices = torch.where(rates < 0.95)[0]
        if len(indices) == 0:
            return
        iterates = list(
            iterate_pgd(
                case, objective, x[indices], y[indices], targets[indices], case.step_count, start[indices]
            )
        )
        for points in iterates[-1:] if case.is_random else iterates:
            new_rates = compute_success_rate(case, points, y[indices], case.selection_sample_count)
            is_better = new_rates > rates[indices]
            examples[indices[is_better]] = points[is_better]
            rates[indices[is_better]] = new_rates[is_better]

    ranked_targets = rank_targets(case, x, y)
    for targets in ranked_targets[: case.target_count]:
        for objective in case.objectives:
            update_examples(objective, targets, x)
    for objective in case.refinements:
        update_examples(objective, ranked_targets[0], examples)
    return examples
