"""Reproduce "Adversarial Examples Are Not Easily Detected" on MNIST or CIFAR-10, and check its targets."""

import sys

import torch
from detector_networks import build_detector_parser, load_networks
from dropout_detector import load_network
from harness import print_header, print_row, report_targets

import brittle
from brittle.schemas.detection import ADAPTIVE_ATTACK, AdaptiveAttackResult, DetectionRecord, DetectorResult

EPS = {"mnist": 0.25, "cifar10": 8 / 255}
MAX_MINUTES = {"mnist": 30, "cifar10": 60}
# The largest distance, as a multiple of the undefended model's: for Feinman's two detectors, and the rest.
MAX_FEINMAN_RATIO, MAX_DISTANCE_RATIO = {"mnist": 2.5, "cifar10": 7.0}, 1.5
# A weak attack that each detector's authors tested, on a data set where they report that it works. Li and Li
# used L-BFGS on ImageNet, so C&W on MNIST replaces that.
CLAIMS = {
    "extra-class": {"mnist": "FGSM"},
    "binary-network": {"mnist": "FGSM", "cifar10": "FGSM"},
    "inner-layer": {"cifar10": "FGSM"},
    "input-pca": {"mnist": "FGSM", "cifar10": "FGSM"},
    "pca-reduction": {"mnist": "C&W"},
    "cascade": {"mnist": "C&W"},
    "mmd": {"mnist": "FGSM"},
    "kernel-density": {"mnist": "JSMA"},
    "dropout": {"mnist": "JSMA"},
    "blur": {"mnist": "C&W"},
    "feature-squeezing": {"mnist": "FGSM"},
    "mahalanobis": {"cifar10": "FGSM"},
    "lid": {"mnist": "JSMA"},
}
# A detector is effective at this AUC or, without one, at this fraction of examples undone or sets flagged.
MIN_AUC, MIN_STOPPED_FRACTION = 0.85, 0.7


def main() -> bool:
    parser = build_detector_parser(__doc__)
    parser.add_argument("--only", nargs="+", default=["all"], metavar="DETECTOR")
    parser.add_argument("--untargeted", action="store_true")
    parser.add_argument("--no-transfer", action="store_true", help="omits the limited-knowledge attacker")
    parser.add_argument("--authors-network", action="store_true", help="that of dropout_detector.py")
    parser.add_argument("--time-limit", type=float, help="seconds; the same command resumes")
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    name, targeted = arguments.name, not arguments.untargeted
    (defender, attacker), training_seconds = load_networks(
        name, arguments.train, arguments.out / "detector-networks"
    )
    suffix = "" if targeted else "-untargeted"
    if arguments.authors_network:
        # It is trained on the attacker's images too, which favours transfer.
        suffix += "-authors"
        defender = load_network(name, arguments.train, arguments.out / f"dropout-{name}/network.safetensors")
    result = brittle.detect(
        defender,
        arguments.test,
        arguments.only,
        arguments.train,
        eps=EPS[name],
        targeted=targeted,
        substitute=None if arguments.no_transfer else attacker,
        transfer=not arguments.no_transfer,
        limit=arguments.limit,
        device="cpu",
        out=arguments.out / f"detectors-{name}{suffix}",
        time_limit=arguments.time_limit,
    )
    seconds = result.record.cost.seconds
    print(f"Training took {training_seconds:.0f} CPU s, and the evaluation {seconds:.0f} s.\n")
    print_table(result.record)
    time_target = (
        f"within {MAX_MINUTES[name]} minutes",
        training_seconds + seconds <= 60 * MAX_MINUTES[name],
    )
    return report_targets(
        [
            time_target,
            *(target for metrics in result.record.detectors for target in build_targets(name, metrics)),
        ]
    )


def print_table(record: DetectionRecord) -> None:
    distances = [distance for distance in record.undefended if distance is not None]
    mean_distance = sum(distances) / len(distances)
    print(f"Accuracy {record.clean_accuracy:.1%}, undefended L2 {mean_distance:.3f}, {record.splits}")
    print(*record.bare_attacks, *record.skipped, "", sep="\n")
    attacks = [attack.name for attack in record.bare_attacks]
    print_header(
        "Detector", "FPR", *attacks, "Success rate", "Detector-specific", "Generic", "Worst case", "Transfer"
    )
    for result in record.detectors:
        stopped, perfect = get_stopped_fractions(result), result.perfect_knowledge
        cells = [
            f"{stopped[a][0]:.0%}" + (f" ({stopped[a][1]:.2f})" if stopped[a][1] else "") for a in attacks
        ]
        if perfect:
            cells.append(f"{perfect.worst.wins / perfect.images:.0%}")
            cells += [
                format_distance_ratio(attack, perfect.images)
                for attack in (perfect.purpose_made, perfect.generic, perfect.worst)
            ]
            if best := max(result.limited_knowledge, key=lambda transfer: transfer.wins, default=None):
                cells.append(f"{best.wins / perfect.images:.0%} at {best.mean_l2:.2f}")
        elif adaptive := result.set_attack:
            image_count = len(adaptive.distances)
            cells += [f"{adaptive.wins / image_count:.0%}", format_distance_ratio(adaptive, image_count)]
            cells.append(f"{stopped[ADAPTIVE_ATTACK][0]:.0%} of sets flagged")
        rate = "–" if result.false_positive_rate is None else f"{result.false_positive_rate:.1%}"
        print_row(f"`{result.name}`", rate, *cells, *["–"] * (len(attacks) + 5 - len(cells)))
    print()


def format_distance_ratio(attack: AdaptiveAttackResult | None, image_count: int) -> str:
    if attack is None or attack.ratio is None:
        return "–"
    return f"{attack.ratio:.2f}×" + (
        f" ({image_count - attack.wins} failed)" if attack.wins < image_count else ""
    )


def get_stopped_fractions(result: DetectorResult) -> dict[str, tuple[float, float | None]]:
    """Return each zero-knowledge attack's stopped fraction and AUC. Sets count up to a size of 50."""
    sets = {test.attack: (test.flagged, None) for test in result.set_tests if test.attack and test.size <= 50}
    return sets | {
        attack.attack: (attack.stopped / attack.examples, attack.roc and attack.roc.auc)
        for attack in result.zero_knowledge
    }


def build_targets(name: str, result: DetectorResult) -> list[tuple[str, bool]]:
    checks = []
    if attack := CLAIMS[result.name].get(name):
        fraction, auc = get_stopped_fractions(result)[attack]
        checks.append(
            (f"works against {attack}", auc >= MIN_AUC if auc else fraction >= MIN_STOPPED_FRACTION)
        )
    if perfect := result.perfect_knowledge:
        max_ratio = (
            MAX_FEINMAN_RATIO[name] if result.name in ("kernel-density", "dropout") else MAX_DISTANCE_RATIO
        )
        generic_ratio = perfect.generic_over_purpose_made
        checks += [
            ("is evaded on 98% of images", perfect.worst.wins >= 0.98 * perfect.images),
            (f"costs at most {max_ratio}× ({perfect.worst.ratio:.2f})", perfect.worst.ratio <= max_ratio),
            (f"generic within 10% of detector-specific ({generic_ratio:.3f})", generic_ratio <= 1.1),
        ]
    return [(f"{result.name}: {description}", is_met) for description, is_met in checks]


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
