"""What breadth.py times: every public function and command, with options reduced to fit an hour."""

import math
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from gradient_attacks import Peer, from_foolbox, from_torchattacks
from harness import Case

import brittle
from brittle.api.attack import get_all_attacks
from brittle.evaluation.studies.task import STUDIES
from brittle.physical import PhysicalAttack

STEPS, QUERIES = 10, 200
# Each attack takes those of these options that it has.
SHORT_OPTIONS = {"steps": STEPS, "queries": QUERIES, "rounds": 2, "starts": 8, "samples": 16, "lessons": 30}
SHORT_OPTIONS |= {"seeds": 8, "epochs": 2, "share": 0.025, "angles": 7, "shifts": 3, "wearers": 4}
TINY, THOUSAND, LARGE, PHOTOS = "10", "1,000", "10,000", "photos"
DIGITS = (TINY, THOUSAND, LARGE)
DETECTOR = "hf:facebook/detr-resnet-50"
WRAPPERS = {
    "defend": lambda model: brittle.defend(model, "jpeg:75"),
    "with_gradient": lambda model: brittle.defend(
        model, brittle.with_gradient(lambda x: x.round(decimals=1))
    ),
    "guard": lambda model: brittle.guard(model, lambda x: x.diff().abs().mean((1, 2, 3)), 0.15),
}


@dataclass(frozen=True)
class BenchmarkInput:
    name: str
    # As they are named on the command line.
    model: str
    data: Path
    train: Path | None
    case: Case

    @property
    def tensors(self) -> tuple:
        return self.case.x, self.case.y

    def take_fraction(self, fraction: float) -> "BenchmarkInput":
        count = max(
            min(len(self.case.x), 4 if self.name == PHOTOS else 10), math.ceil(fraction * len(self.case.x))
        )
        return replace(self, case=replace(self.case, x=self.case.x[:count], y=self.case.y[:count]))


@dataclass(frozen=True)
class Benchmark:
    name: str
    python: Callable[[BenchmarkInput], object] | None = None
    # With {model}, {data}, {train} and {eps}.
    shell: str | None = None
    inputs: tuple[str, ...] = (*DIGITS, PHOTOS)
    # The fraction of each input's images that it takes.
    fraction: float = 1.0
    # Whether it is fast enough to ignore `fraction` on the MNIST inputs.
    uses_all_digits: bool = False
    peers: tuple[Peer, ...] = ()
    is_attack: bool = False
    minimises: bool = False

    def select_input(self, full_input: BenchmarkInput) -> BenchmarkInput:
        return (
            full_input
            if self.uses_all_digits and full_input.name != PHOTOS
            else full_input.take_fraction(self.fraction)
        )


def _build_peers() -> dict[str, tuple[Peer, ...]]:
    """Return the other libraries' attacks, with the same step or query counts."""
    diverse_inputs = from_torchattacks("DIFGSM", 0.2, steps=STEPS, decay=1.0)
    return {
        "fgsm": (from_torchattacks("FGSM"), from_foolbox("FGSM")),
        "bim": (from_torchattacks("BIM", 0.2, steps=STEPS),),
        "pgd": (from_torchattacks("PGD", 0.25, steps=STEPS),),
        "momentum": (from_torchattacks("MIFGSM", 0.2, steps=STEPS),),
        "diverse-inputs": (diverse_inputs,),
        "transfer": (diverse_inputs,),
        "apgd": (from_torchattacks("APGD", steps=STEPS),),
        "square": (from_torchattacks("Square", n_queries=QUERIES, resc_schedule=False),),
        "deepfool": (from_foolbox("L2DeepFoolAttack", steps=STEPS),),
        # With so few steps, Foolbox would otherwise end a round at the first one that gains nothing.
        "cw": (from_foolbox("L2CarliniWagnerAttack", steps=STEPS, binary_search_steps=2, abort_early=False),),
        "fab": (from_torchattacks("FAB", steps=STEPS),),
        "fmn": (from_foolbox("L2FMNAttack", steps=STEPS),),
    }


def _build_attack_benchmark(name: str, attack_class: type, peers: tuple[Peer, ...]) -> Benchmark:
    options = {
        field.name: SHORT_OPTIONS[field.name] for field in fields(attack_class) if field.name in SHORT_OPTIONS
    }
    if name != "jsma":
        options.pop("share", None)
    attack = attack_class(**options, **({"words": "seven"} if name == "typographic" else {}))
    is_physical = isinstance(attack, PhysicalAttack)

    def run_benchmark(sample: BenchmarkInput) -> object:
        model, eps = sample.case.model, None if is_physical or attack.minimises else sample.case.eps
        surrogates = [model] if name == "transfer" else None
        target = 1 if name == "typographic" else None
        return brittle.attack(model, sample.tensors, attack, eps, surrogates=surrogates, target=target)

    # Those that spend hundreds of passes on an image get a tenth of the images.
    is_short = name == "transfer" or (
        not is_physical and attack.access == "gradients" and not attack.minimises
    )
    shell = f"attack pgd {{model}} {{data}} --eps {{eps}} --steps {STEPS}" if name == "pgd" else None
    fraction, uses_all_digits = 1.0 if is_short else 0.1, is_physical or name in ("transfer", "substitute")
    return Benchmark(
        f"attack {name}",
        run_benchmark,
        shell,
        fraction=fraction,
        uses_all_digits=uses_all_digits,
        peers=peers,
        is_attack=True,
        minimises=not is_physical and attack.minimises,
    )


def _build_study_benchmark(name: str) -> Benchmark:
    def run_benchmark(sample: BenchmarkInput) -> object:
        return brittle.study(
            name, sample.case.model, sample.tensors, sample.case.eps, train=sample.train, quick=True
        )

    shell = "study boundary {model} {data} --eps {eps} --quick" if name == "boundary" else None
    return Benchmark(f"study {name}, quick", run_benchmark, shell, inputs=(THOUSAND,))


def _run_audit(sample: BenchmarkInput, **options: object) -> brittle.Result:
    return brittle.audit(sample.case.model, sample.tensors, sample.case.eps, **options)


def _audit_tags(sample: BenchmarkInput) -> object:
    """Each class is a label, whose logit is the log-odds of the class plus 2. Some images have two."""

    def compute_tag_logits(images: torch.Tensor) -> torch.Tensor:
        logits = sample.case.model(images)
        others = logits[:, None] - 1e4 * torch.eye(logits.shape[1])
        return logits - others.logsumexp(2) + 2

    return brittle.audit(compute_tag_logits, sample.case.x, sample.case.eps, task="multilabel").record


def _audit_segmenter(sample: BenchmarkInput) -> object:
    """A blur and a threshold, which separate the digit from the background."""
    blur = torch.nn.Conv2d(1, 1, 3, padding=1)
    blur.load_state_dict({"weight": torch.ones(1, 1, 3, 3), "bias": torch.tensor([-3.5])})
    masks = (sample.case.x[:, 0] > 0.4).long()
    return brittle.audit(blur, (sample.case.x, masks), sample.case.eps, task="segmentation").record


def _audit_with_mask(sample: BenchmarkInput) -> object:
    height, width = sample.case.x.shape[2:]
    return _run_audit(sample, scale=(torch.arange(width) < width // 2).expand(height, width))


def _run_corruptions(sample: BenchmarkInput) -> object:
    return brittle.evaluate_corruptions(sample.case.model, sample.tensors, severities=3, processes=1)


def _save_and_load(sample: BenchmarkInput) -> None:
    with TemporaryDirectory() as directory:
        brittle.attack(sample.case.model, sample.tensors, "fgsm", sample.case.eps).save(directory)
        brittle.load_result(directory)


def _audit_wrapped_model(wrap: Callable, sample: BenchmarkInput) -> object:
    return brittle.audit(wrap(sample.case.model), sample.tensors, sample.case.eps)


def _run_certify(sample: BenchmarkInput) -> object:
    return brittle.certify(sample.case.model, sample.tensors, 0.01, method="crown")


def _predict_smoothed(sample: BenchmarkInput) -> object:
    return brittle.predict_smoothed(sample.case.model, sample.case.x, samples=100)


def _run_detect(sample: BenchmarkInput) -> object:
    return brittle.detect(sample.case.model, sample.tensors, "lid", sample.train, train_limit=2000, limit=16)


def _run_transfer_study(sample: BenchmarkInput) -> object:
    models = [sample.case.model, WRAPPERS["with_gradient"](sample.case.model)]
    return brittle.study_transfer(models, sample.tensors, sample.case.eps)


def _read_all_images(sample: BenchmarkInput) -> None:
    """Loading is lazy, so the images are also classified, by a model that costs nothing."""
    class_count = sample.case.model(sample.case.x[:1]).shape[1]
    ranks = torch.arange(class_count, dtype=torch.float32)
    model, size = lambda x: x.mean((1, 2, 3))[:, None] * ranks, sample.case.x.shape[-1]
    brittle.audit(model, brittle.load_data(sample.data), 0, size=size)


def build_benchmarks() -> list[Benchmark]:
    peers, common_arguments = _build_peers(), "{model} {data} --eps {eps}"
    return [
        Benchmark("help", shell="--help", inputs=(TINY,)),
        Benchmark("demo", shell="demo", inputs=(TINY,)),
        Benchmark("load_model", lambda sample: brittle.load_model(sample.model), inputs=(TINY, PHOTOS)),
        Benchmark("load_data", _read_all_images),
        Benchmark("audit", _run_audit, f"audit {common_arguments} --out first", is_attack=True),
        Benchmark("audit, quick", lambda sample: _run_audit(sample, effort="quick"), is_attack=True),
        Benchmark(
            "gate",
            shell=f"audit {common_arguments} --seed 1 --fail-under 0.1 --out second",
            inputs=(THOUSAND,),
        ),
        Benchmark("top-k", partial(_run_audit, top_k=3), inputs=(THOUSAND, LARGE), fraction=0.1),
        Benchmark("scale", _audit_with_mask, inputs=DIGITS, fraction=0.1),
        Benchmark("scores", partial(_run_audit, access="scores", queries=QUERIES), None, DIGITS, 0.1),
        Benchmark("multilabel", _audit_tags, inputs=DIGITS, fraction=0.1),
        Benchmark(
            "verification",
            partial(_run_audit, task="verification", threshold=0.5),
            f"audit {common_arguments} --task verification --threshold 0.5 --limit 100",
            DIGITS,
            0.1,
        ),
        Benchmark("segmentation", _audit_segmenter, inputs=DIGITS, fraction=0.1),
        Benchmark(
            "object-detection",
            shell=f"audit {DETECTOR} ../coco/instances_val2017.json --eps 4/255 --limit 1 --size 224 "
            "--effort quick",
            inputs=(PHOTOS,),
        ),
        Benchmark(
            "corruptions",
            _run_corruptions,
            "corruptions {model} {data} --severities 3 --processes 1 --limit 4",
            fraction=0.1,
        ),
        Benchmark("report", shell="report first", inputs=(THOUSAND,)),
        Benchmark("compare", shell="compare first second", inputs=(THOUSAND,)),
        *(
            Benchmark(f"{name}, audit", partial(_audit_wrapped_model, wrap), inputs=DIGITS, fraction=0.02)
            for name, wrap in WRAPPERS.items()
        ),
        Benchmark("fgsm, save, load_result", _save_and_load),
        *(
            _build_attack_benchmark(name, attack_class, peers.get(name, ()))
            for name, attack_class in get_all_attacks().items()
        ),
        Benchmark(
            "certify",
            _run_certify,
            "certify {model} {data} --eps 0.01 --method crown --limit 20",
            DIGITS,
            0.02,
        ),
        Benchmark("predict_smoothed", _predict_smoothed, fraction=0.05),
        Benchmark(
            "train",
            lambda sample: brittle.train(sample.tensors, eps=0.1, epochs=1, effort="quick"),
            "train {data} --eps 0.1 --epochs 1 --effort quick --out trained",
            (THOUSAND, LARGE),
        ),
        Benchmark(
            "detect",
            _run_detect,
            "detect {model} {data} --detector lid --train {train} --train-limit 2000 --limit 16",
            (THOUSAND,),
        ),
        Benchmark("study_transfer", _run_transfer_study, fraction=0.1),
        *map(_build_study_benchmark, STUDIES),
        Benchmark("study_carrl, quick", lambda _: brittle.study_carrl(quick=True), inputs=(TINY,)),
        Benchmark("rl adversary --quick", shell="rl adversary --quick", inputs=(TINY,)),
    ]
