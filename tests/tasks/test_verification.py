"""Verification audits of a linear encoder, against the solutions of convex problems."""

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.optimize import minimize
from torch.nn import functional

import brittle
from brittle.cli.app import run
from brittle.core.errors import InputError
from brittle.core.spec import ModelSpec
from brittle.data.pairs import load_pairs
from brittle.report.comparability import align_runs

EPS, THRESHOLD = 0.012, 0.8


@pytest.fixture
def faces(images):
    """Eight identities with five noisy images each."""
    identities = torch.arange(40) // 5
    return ((images[identities] * 0.8 + images.flip(0) * 0.2) * 255).round() / 255, identities


def compute_similarity(model, first, second):
    return functional.cosine_similarity(model(first), model(second))


def can_impersonate(model, x, reference, eps):
    """The accepted embeddings are a convex cone, so this concave maximum is global."""
    weight, embedding = model[1].weight.double().numpy(), model(x[None])[0].double().numpy()
    direction = functional.normalize(model(reference[None]))[0].double().numpy()

    def compute_deficit(delta):
        moved = embedding + weight @ delta
        norm = np.linalg.norm(moved)
        return THRESHOLD * norm - moved @ direction, (THRESHOLD * moved / norm - direction) @ weight

    return minimize(compute_deficit, np.zeros(48), jac=True, bounds=[(-eps, eps)] * 48).fun < 0


def test_impersonation_verdicts_are_exact(linear_model, images):
    references, eps = images.roll(1, 0), 0.04
    data = (images, references, [False] * 40)
    result = brittle.audit(linear_model, data, eps, threshold=THRESHOLD)
    expected = [can_impersonate(linear_model, *pair, eps) for pair in zip(images, references, strict=True)]
    assert 5 < sum(expected) < 35
    assert (~result.robust).tolist() == expected
    assert result.task.robust.impersonation.rate == np.mean(expected)
    assert result.task.robust.dodging is None


def test_identities_give_pairs_and_a_held_out_threshold(linear_model, faces, tmp_path):
    x, identities = faces
    result = brittle.audit(
        linear_model, faces, [0.005, 0.03], task="verification", false_accept_rate=0.05, out=tmp_path
    )
    task, references = result.task, torch.tensor(result.task.references)
    is_same = identities[references] == identities
    assert (references != torch.arange(40)).all()
    assert result.record.per_image.label == is_same.long().tolist()
    assert (task.genuine_pairs, task.impostor_pairs) == (24, 16)

    is_held_out = identities[:, None] != identities
    is_held_out[torch.arange(40), references] = is_held_out[references, torch.arange(40)] = False
    embeddings = functional.normalize(linear_model(x))
    held_out = (embeddings @ embeddings.T)[is_held_out.triu()]
    assert task.calibration_pairs == len(held_out)
    assert int((held_out > task.threshold + 1e-6).sum()) == int(0.05 * len(held_out))

    is_accepted = compute_similarity(linear_model, result.adversarial, x[references]) > task.threshold
    assert result.robust.equal(is_accepted == is_same)
    assert task.robust.dodging.rate == pytest.approx(float((~is_accepted[is_same]).float().mean()))
    assert task.clean.auc > task.curve[0].auc > task.curve[1].auc == task.robust.auc
    assert "ROC" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_roc_does_not_depend_on_where_searches_stop(linear_model, faces):
    low, high = (
        brittle.audit(linear_model, faces, 0.03, task="verification", threshold=threshold).task.robust.auc
        for threshold in (0.1, 0.95)
    )
    assert low == pytest.approx(high, abs=0.03)


def test_given_pairs_hold_out_every_second_impostor(linear_model, faces):
    x, is_same = faces[0], torch.arange(40) % 5 == 0
    references = torch.where(is_same[:, None, None, None], x.roll(-1, 0), x.roll(7, 0))
    result = brittle.audit(linear_model, (x, references, is_same), 0, false_accept_rate=0.1)
    held_out = (~is_same).nonzero()[1::2, 0]
    assert sorted(result.record.per_image.index + held_out.tolist()) == list(range(40))
    expected = compute_similarity(linear_model, x, references)[held_out].sort().values[-2]
    assert result.task.threshold == pytest.approx(float(expected), abs=1e-6)
    with pytest.raises(InputError, match="needs 100 held-out impostor pairs, but the data gives 16"):
        brittle.audit(linear_model, (x, references, is_same), EPS)


def test_other_references_are_another_run(linear_model, images, tmp_path):
    brittle.audit(linear_model, (images, images, [True] * 40), 0, threshold=0.5, out=tmp_path)
    with pytest.raises(InputError, match="differs in `data`"):
        brittle.audit(linear_model, (images, images.flip(0), [True] * 40), 0, threshold=0.5, out=tmp_path)


def test_encoders_with_their_own_thresholds_can_be_compared(linear_model, faces):
    first, second = (
        brittle.audit(model, faces, EPS, task="verification", effort="quick")
        for model in (linear_model, lambda x: linear_model(x)[:, :4])
    )
    assert first.task.threshold != second.task.threshold
    assert len(align_runs({"first": first.record, "second": second.record})) == 2
    assert first.metrics["dodging_rate"] == first.task.robust.dodging.rate


def test_label_only_attacker_finds_verified_examples(linear_model, faces):
    keywords = {"task": "verification", "threshold": THRESHOLD, "limit": 8}
    white_box = brittle.audit(linear_model, faces, 0.1, **keywords)
    result = brittle.audit(linear_model, faces, 0.1, access="labels", queries=300, **keywords)
    assert white_box.robust_accuracy <= result.robust_accuracy < result.clean_accuracy
    assert result.task.robust.auc is None


def test_hub_classifiers_load_as_encoders(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        config = transformers.ViTConfig(image_size=4, patch_size=2, **sizes)
        network = transformers.ViTForImageClassification(config).eval()
        x = torch.rand(4, 3, 4, 4)
    network.save_pretrained(tmp_path)
    model = brittle.load_model(tmp_path, task="verification", mean=0, std=1)
    result = brittle.audit(model, (x, x.roll(1, 0), [True] * 4), 0, threshold=0.5)
    tokens = network.vit(x).last_hidden_state[:, 0]
    expected = functional.cosine_similarity(tokens, tokens.roll(1, 0))
    assert result.record.per_image.confidence == pytest.approx(expected.tolist(), abs=1e-5)


def test_command_reads_directories_by_identity(linear_model, faces, tmp_path, capsys):
    torch.save(linear_model, tmp_path / "net.pt")
    for index, (image, identity) in enumerate(zip(*faces, strict=True)):
        path = tmp_path / "people" / f"person {identity}" / f"{index:02}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray((image * 255).round().byte().permute(1, 2, 0).numpy()).save(path)
    arguments = map(str, [tmp_path / "net.pt", tmp_path / "people", "--out", tmp_path / "run"])
    assert run(["audit", *arguments, "--trust", "--eps", str(EPS), "--task", "verification"]) == 0
    assert "Impersonation" in capsys.readouterr().out
    expected = brittle.audit(linear_model, faces, EPS, task="verification")
    assert brittle.load_result(tmp_path / "run").robust.equal(expected.robust)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"threshold": 1.5}, "cosine similarity between -1 and 1"),
        ({"threshold": 0.5, "false_accept_rate": 0.1}, "pass only one"),
        ({"target": 1}, "`target` does not apply"),
        ({"task": "classification", "false_accept_rate": 0.1}, "`false_accept_rate` does not apply"),
    ],
)
def test_invalid_arguments_are_refused(linear_model, faces, keywords, message):
    with pytest.raises(InputError, match=message):
        brittle.audit(linear_model, faces, EPS, **{"task": "verification"} | keywords)


def test_names_that_look_the_same_are_one_identity(images):
    names = ["Ann Lee", "Ann\u00a0Lee", "Jos\u00e9", "Jose\u0301"]
    pairs = load_pairs((images[:4], names), ModelSpec(), None, 0, holds_out=False)
    assert pairs.audited[pairs.is_same].tolist() == [[0, 1], [2, 3]]


def test_invalid_pairs_are_refused(linear_model, images):
    with pytest.raises(InputError, match="no identities"):
        brittle.audit(linear_model, images, EPS, task="verification")
    with pytest.raises(InputError, match="40 images, 39 references"):
        brittle.audit(linear_model, (images, images[1:], [True] * 40), EPS, threshold=0.5)
