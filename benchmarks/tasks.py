"""Compare verification and multi-label audits with 100-step PGD with five restarts.

Small networks are trained first, ordinarily and with FGSM: encoders on 20 of the ORL faces' 40 people, who
are audited on the other 20, and taggers on mosaics of four MNIST digits. DINOv2 is audited on 8 people.
"""

import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from harness import build_parser, print_header, print_row, report_targets
from torch import Tensor, nn
from torch.nn import functional

import brittle

STEPS, RESTARTS, MIN_SPEEDUP = 100, 5, 10
CASES = ("verification", "dinov2", "multilabel")
# Maps (images, row indices) to margins, which are positive where the attack has succeeded, and to a loss.
Objective = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


def run_pgd(objective: Objective, x: Tensor, eps: float) -> tuple[Tensor, int]:
    """Return the mask of successes at any step, and the passes. Restarts skip the rows that are broken."""
    with torch.no_grad():
        is_broken, pass_count = objective(x, torch.arange(len(x)))[0] > 0, len(x)
    for _ in range(RESTARTS):
        for rows in filter(len, (~is_broken).nonzero()[:, 0].split(64)):
            lower, upper = (x[rows] - eps).clamp(min=0), (x[rows] + eps).clamp(max=1)
            point = lower.lerp(upper, torch.rand_like(lower))
            for _ in range(STEPS):
                margin, loss = objective(point.requires_grad_(), rows)
                is_broken[rows] |= margin > 0
                gradient = torch.autograd.grad(loss.sum(), point)[0]
                point = (point.detach() + 2.5 * eps / STEPS * gradient.sign()).clamp(lower, upper)
            pass_count += 2 * STEPS * len(rows)
    return is_broken, pass_count


def build_network(output_count: int, size: tuple[int, int]) -> nn.Module:
    layers = [nn.Conv2d(1, 16, 4, 2, 1), nn.ReLU(), nn.Conv2d(16, 32, 4, 2, 1), nn.ReLU()]
    layers += [nn.Conv2d(32, 32, 4, 2, 1), nn.ReLU(), nn.Flatten()]
    return nn.Sequential(*layers, nn.Linear(32 * (size[0] // 8) * (size[1] // 8), output_count))


def train_network(
    network: nn.Module, path: Path, compute_loss: Callable, sample_batch: Callable, steps: int, eps: float
) -> nn.Module:
    if not path.exists():
        optimizer = torch.optim.Adam(network.parameters())
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=steps)
        for step in range(steps):
            x, y = sample_batch()
            if radius := eps * min(1, 2 * step / steps):
                noisy = (x + radius * (2 * torch.rand_like(x) - 1)).requires_grad_()
                signs = torch.autograd.grad(compute_loss(network(noisy), y), noisy)[0].sign()
                x = (noisy.detach() + 1.25 * radius * signs).clamp(x - radius, x + radius).clamp(0, 1)
            optimizer.zero_grad()
            compute_loss(network(x), y).backward()
            optimizer.step()
            schedule.step()
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.save(network.state_dict(), path)
    network.load_state_dict(torch.load(path))
    return network.eval().requires_grad_(False)


def measure_seconds(function: Callable) -> tuple:
    start_time = time.process_time()
    return function(), time.process_time() - start_time


def compare(
    name: str, ours: tuple, theirs: tuple, broken_count: int, missed_count: int
) -> list[tuple[str, bool]]:
    (result, seconds), ((is_broken, pass_count), pgd_seconds) = ours, theirs
    our_passes = result.record.cost.forward + result.record.cost.backward
    print_row(
        name,
        len(is_broken),
        f"{broken_count} / {int(is_broken.sum())}",
        missed_count,
        f"{our_passes:,} / {pass_count:,}",
        f"{seconds:.1f} / {pgd_seconds:.1f}",
        f"{pgd_seconds / seconds:.1f}×",
        result.reliable,
    )
    return [
        (f"{name}: never weaker", not missed_count),
        (f"{name}: 10× faster", pgd_seconds >= MIN_SPEEDUP * seconds),
    ]


def load_faces(data: Path) -> tuple[Tensor, Tensor]:
    with np.load(data / "orl_faces.npz") as arrays:
        x = functional.avg_pool2d(torch.from_numpy(arrays["x"]).reshape(-1, 1, 112, 92) / 255, 2)
        return x, torch.from_numpy(arrays["y"])


def run_dinov2(data: Path, side: int, eps: float, pair_count: int) -> list[tuple[str, bool]]:
    x, y = load_faces(data)
    faces = functional.interpolate(x[y < 8], side, mode="bilinear", antialias=True).expand(-1, 3, -1, -1)
    encoder = brittle.load_model("hf:facebook/dinov2-small", task="verification").requires_grad_(False)
    name = f"verification, DINOv2 at {side} pixels, {255 * eps:g}/255"
    return compare_verification(name, encoder, faces, y[y < 8], eps, pair_count)


def run_verification(data: Path, models: Path, training_eps: float, eps: float) -> list[tuple[str, bool]]:
    x, y = load_faces(data)
    centers = functional.normalize(torch.randn(20, 32))

    def sample_batch() -> tuple[Tensor, Tensor]:
        rows = (y < 20).nonzero()[:, 0][torch.randint(200, (32,))]
        return x[rows].roll(torch.randint(-3, 4, (2,)).tolist(), (2, 3)), y[rows]

    def compute_loss(embeddings: Tensor, labels: Tensor) -> Tensor:
        return functional.cross_entropy(10 * functional.normalize(embeddings) @ centers.T, labels)

    path = models / f"encoder-{training_eps:.3f}.pt"
    encoder = train_network(build_network(32, (56, 46)), path, compute_loss, sample_batch, 400, training_eps)
    name = f"verification, {'FGSM-trained' if training_eps else 'ordinary'}, {255 * eps:g}/255"
    return compare_verification(name, encoder, x[y >= 20], y[y >= 20], eps)


def compare_verification(
    name: str, encoder: nn.Module, faces: Tensor, identities: Tensor, eps: float, limit: int | None = None
) -> list[tuple[str, bool]]:
    def embed_faces(images: Tensor) -> Tensor:
        output = encoder(images)
        return getattr(output, "pooler_output", output)

    keywords = {"task": "verification", "limit": limit, "size": faces.shape[2:]}
    ours = measure_seconds(lambda: brittle.audit(encoder, (faces, identities), eps, **keywords))
    task, per_image, robust = ours[0].task, ours[0].record.per_image, ours[0].robust
    references, signs = embed_faces(faces[task.references]), 1 - 2 * torch.tensor(per_image.label)

    def compute_margins(images: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        similarities = functional.cosine_similarity(embed_faces(images), references[rows])
        margins = signs[rows] * (similarities - task.threshold)
        return margins, margins

    theirs = measure_seconds(lambda: run_pgd(compute_margins, faces[per_image.index], eps))
    return compare(name, ours, theirs, int((~robust).sum()), int((theirs[0][0] & robust).sum()))


def run_multilabel(
    data: Path, models: Path, training_eps: float, eps: float, image_count: int
) -> list[tuple[str, bool]]:
    def load_digits(split: str) -> tuple[Tensor, Tensor]:
        with np.load(data / f"mnist_{split}.npz") as arrays:
            digits = functional.avg_pool2d(torch.from_numpy(arrays["x"]).reshape(-1, 1, 28, 28) / 255, 2)
            return digits, torch.from_numpy(arrays["y"])

    def build_mosaics(digits: Tensor, labels: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        tiles = functional.pad(digits[rows], (1, 1, 1, 1)).view(-1, 2, 2, 16, 16)
        return tiles.transpose(2, 3).reshape(-1, 1, 32, 32), functional.one_hot(labels[rows], 10).amax(
            1
        ).float()

    network = nn.Sequential(*build_network(10, (32, 32))[:-2], nn.Conv2d(32, 64, 2, 2), nn.ReLU())
    network += nn.Sequential(nn.Conv2d(64, 10, 1), nn.AdaptiveMaxPool2d(1), nn.Flatten())
    training_set, loss = load_digits("train"), functional.binary_cross_entropy_with_logits
    tagger = train_network(
        network,
        models / f"tagger-{training_eps:.3f}.pt",
        loss,
        lambda: build_mosaics(*training_set, torch.randint(60_000, (32, 4))),
        1500,
        training_eps,
    )
    x, tags = build_mosaics(*load_digits("test"), torch.arange(4 * image_count).view(-1, 4))
    name, signs = f"{'FGSM-trained' if training_eps else 'ordinary'}, {eps:g}", 1 - 2 * tags

    def compute_image_margins(images: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        margins = tagger(images) * signs[rows]
        return margins.amax(1), functional.softplus(margins).sum(1)

    def compute_label_margins(images: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        margins = (tagger(images) * signs[rows // 10]).gather(1, rows[:, None] % 10)[:, 0]
        return margins, margins

    # The audit also measures each label's rates, which this PGD does not.
    ours = measure_seconds(lambda: brittle.audit(tagger, (x, tags), eps))
    theirs, robust = measure_seconds(lambda: run_pgd(compute_image_margins, x, eps)), ours[0].robust
    missed_count = int((theirs[0][0] & robust).sum())
    targets = compare(f"any label, {name}", ours, theirs, int((~robust).sum()), missed_count)

    x, tags = x[: image_count // 10], tags[: image_count // 10]
    ours = measure_seconds(lambda: brittle.audit(tagger, (x, tags), eps))
    theirs = measure_seconds(lambda: run_pgd(compute_label_margins, x.repeat_interleave(10, 0), eps))
    # The result has counts by label and direction, not single pairs.
    masks, rates = torch.stack([tags, 1 - tags]), ours[0].task.robust
    all_rates = [[rate or 0 for rate in each] for each in (rates.hiding_rate, rates.adding_rate)]
    our_counts = (torch.tensor(all_rates) * masks.sum(1)).round()
    missed_count = int(((masks * theirs[0][0].view(-1, 10)).sum(1) - our_counts).clamp(min=0).sum())
    return targets + compare(f"each label, {name}", ours, theirs, int(our_counts.sum()), missed_count)


def main() -> bool:
    parser = build_parser(__doc__)
    parser.add_argument("--models", type=Path, default=Path("brittle-runs/task-models"), help="a cache")
    parser.add_argument("--images", type=int, default=300, help="for multi-label; a tenth for each label")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    # The first audit pays for imports.
    brittle.audit(
        nn.Flatten(), (torch.rand(8, 1, 2, 2), torch.arange(8) % 2), 0.1, task="verification", threshold=0.9
    )
    print_header(
        "Case", "Attacked", "Broken: audit / PGD", "PGD only", "Passes", "CPU seconds", "Faster", "Reliable"
    )
    targets = []
    for training_eps, eps in ((0, 2 / 255), (8 / 255, 6 / 255)) if "verification" in arguments.cases else ():
        torch.manual_seed(0)
        targets += run_verification(arguments.data, arguments.models, training_eps, eps)
    for eps, pair_count in ((1 / 255, 20), (1 / 1020, 10)) if "dinov2" in arguments.cases else ():
        torch.manual_seed(0)
        targets += run_dinov2(arguments.data, 42, eps, pair_count)
    for training_eps, eps in ((0, 0.02), (0.08, 0.05)) if "multilabel" in arguments.cases else ():
        torch.manual_seed(0)
        targets += run_multilabel(arguments.data, arguments.models, training_eps, eps, arguments.images)
    return report_targets(targets)


if __name__ == "__main__":
    sys.exit(not main())
