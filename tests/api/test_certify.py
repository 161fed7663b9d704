"""`brittle.certify`, and the lower bound of `brittle.audit(certify=True)`."""

import json
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import brittle
from brittle.api.certify import predict_smoothed
from brittle.api.proofs import Contradiction
from brittle.certifying.certifier import Certifier
from brittle.core.draws import fork_rng
from brittle.core.norms import NORMS
from brittle.core.threat import LpBall
from brittle.evaluation.certification.task import CertificationTask
from brittle.report import read_record, write_report
from brittle.runtime import runner


@pytest.fixture
def case(linear_case):
    """A linear model with a mislabelled first image, and a ball where about half of the rest are robust."""
    case = linear_case()
    case.ball = case.splitting_ball(NORMS["linf"])
    case.robust = case.best_margins(case.ball) < 0
    case.robust[0], labels = False, case.labels.clone()
    labels[0] = (labels[0] + 1) % case.classes
    case.data = (case.x, labels)
    return case


def test_certify_finds_exactly_the_robust_images(case, tmp_path):
    result = brittle.certify(case.logits, case.data, [0, case.ball.eps / 50, case.ball.eps])
    assert result.certified.equal(case.robust)
    assert list(result.curves["linf"].values()) == [11 / 12, 11 / 12, int(case.robust.sum()) / 12]
    assert result.record.broken[1:] == (~case.robust[1:]).tolist()
    stored = json.loads((result.save(tmp_path) / "result.json").read_text())
    assert stored["certified"] == case.robust.tolist()
    assert brittle.load_result(tmp_path).certified.equal(case.robust)
    assert "Which bound proved what" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_radii_beyond_first_failure_are_skipped(case):
    result = brittle.certify(case.logits, case.data, [0.8, 0.9])
    assert result.curves == {"linf": {0.8: 0, 0.9: 0}}
    assert result.record.stages[0].tried == 11


def test_certified_requires_every_norm(case):
    ball = case.splitting_ball(NORMS["l2"])
    result = brittle.certify(case.logits, case.data, {"linf": case.ball.eps / 2, "l2": ball.eps})
    both = (case.best_margins(ball) < 0) & (case.best_margins(LpBall(NORMS["linf"], case.ball.eps / 2)) < 0)
    assert result.certified[1:].equal(both[1:])


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_scale_gives_each_value_its_own_radius(norm, tmp_path):
    def model(x):
        logit = x.sum((1, 2, 3)) - 3
        return torch.stack([logit, -logit], 1)

    # The sums exceed 3 by these margins, and an attack can lower them by 0.7 in L∞ and 0.5 in L2.
    margins = torch.tensor([0.45, 0.55, 0.65, 0.75])
    x, scale = ((3 + margins) / 4).view(4, 1, 1, 1).repeat(1, 1, 2, 2), [[3, 0], [0, 4]]
    result = brittle.certify(model, x, 0.1, norm, scale=scale)
    assert result.certified.equal(margins > (0.7 if norm == "linf" else 0.5))
    assert result.record.broken == (~result.certified).tolist()
    assert brittle.load_result(result.save(tmp_path)).record.scale == [scale]
    assert "times a scale for each value" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_one_dimensional_scale_applies_to_channels():
    x = torch.tensor([0.6, 0.4]).view(1, 2, 1, 1).repeat(1, 1, 2, 2)
    for scale, expected in (([1, 0], True), ([1, 1], False)):
        assert brittle.certify(lambda x: 3 * x[:, :, 1, 1], x, 0.15, scale=scale).certified.item() == expected


@pytest.mark.parametrize("last", [nn.Softmax(1), nn.LogSoftmax(1)])
def test_final_softmax_is_supported(case, last):
    result = brittle.certify(lambda x: last(case.logits(x)), case.data, case.ball.eps)
    assert result.certified.equal(case.robust)


def test_single_output_uses_threshold():
    x = torch.tensor([0.1, 0.45, 0.6, 0.95]).view(4, 1, 1, 1)
    result = brittle.certify(lambda x: torch.sigmoid(4 * x.flatten(1) - 2), x, 0.1, threshold=0.6)
    assert result.certified.tolist() == [True, True, False, True]


def test_image_rejected_by_detector_is_not_certified(case):
    rejected = case.x[:, 0, 0, 0] > 0.5
    guarded = brittle.guard(case.logits, lambda x: x[:, 0, 0, 0], threshold=0.5)
    assert (case.robust & rejected).any()
    assert brittle.certify(guarded, case.data, case.ball.eps).certified.equal(case.robust & ~rejected)


def test_onnx_file_gets_same_certificates_as_module(tmp_path):
    from onnx import TensorProto, helper, numpy_helper, save

    with fork_rng():
        model = nn.Sequential(nn.Conv2d(1, 2, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(8, 3))
        x = torch.rand(20, 1, 6, 6)
    model[-1].bias.data -= model(x).mean(0).detach()
    nodes = [
        helper.make_node("Conv", ["x", "0.weight", "0.bias"], ["a"]),
        helper.make_node("Relu", ["a"], ["b"]),
        helper.make_node("MaxPool", ["b"], ["c"], kernel_shape=[2, 2], strides=[2, 2]),
        helper.make_node("Flatten", ["c"], ["d"]),
        helper.make_node("Gemm", ["d", "4.weight", "4.bias"], ["y"], transB=1),
    ]
    signatures = [
        [helper.make_tensor_value_info(n, TensorProto.FLOAT, s)]
        for n, s in (("x", [1, 1, 6, 6]), ("y", [1, 3]))
    ]
    weights = [numpy_helper.from_array(value.numpy(), name) for name, value in model.state_dict().items()]
    graph = helper.make_graph(nodes, "net", *signatures, weights)
    save(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8),
        tmp_path / "net.onnx",
    )
    expected = brittle.certify(model, x, 0.02, method="crown").certified
    assert 0 < expected.sum() < len(x)
    assert brittle.certify(tmp_path / "net.onnx", x, 0.02, method="crown").certified.equal(expected)


def test_smoothing_accepts_any_model(tmp_path):
    def classify_rounded(x):
        return torch.stack([1 - x[:, 0, 0, 0].round(), x[:, 0, 0, 0].round()], 1) * 3

    x = torch.tensor([0.9, 0.6, 0.5, 0.1]).view(4, 1, 1, 1).repeat(1, 1, 2, 2)
    data, state = (x, torch.ones(4, dtype=torch.long)), torch.get_rng_state()
    result = brittle.certify(classify_rounded, data, [0.05, 0.25], method="smoothing")
    assert result.curves == {"l2": {0.05: 0.5, 0.25: 0.25}}
    assert result.record.smoothed == [1, 1, None, 0]
    assert (result.radius <= torch.tensor([0.4, 0.1, 0, 0])).all()
    assert "not the model itself" in (result.save(tmp_path) / "report.html").read_text(encoding="utf-8")
    assert brittle.certify(classify_rounded, data, 0.1, "linf", "smoothing").certified.tolist() == [
        True,
        False,
        False,
        False,
    ]
    assert predict_smoothed(classify_rounded, x, seed=0).tolist() == [1, 1, -1, 0]
    assert torch.get_rng_state().equal(state)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "exact"}, "Unknown method 'exact'"),
        ({"norm": "l1"}, "linf or l2 for certification, got 'l1'"),
        ({"sigma": 0.5}, "`sigma` applies only to smoothing"),
        ({"method": "crown", "branches": 5}, "only to branch-and-bound"),
        ({"scale": [1] * 7}, r"shape \(7,\)"),
        ({"scale": torch.ones(1, 1, 1, 1)}, "must have shape"),
        ({"scale": "wide"}, "must be a number or an array"),
        ({"scale": 0}, "got all zeros"),
        ({"scale": -1}, "negative"),
        ({"method": "smoothing", "scale": 2}, "only to bounds"),
        ({"branches": -1}, "at least 0"),
        ({"method": "smoothing", "sigma": 0}, "`sigma` must be above 0.* got 0"),
        ({"method": "smoothing", "alpha": 0.95}, "`alpha` must be .* got 0.95"),
        ({"method": "smoothing", "samples": 9}, "must be at least 10"),
        ({"method": "smoothing", "sigma": 0.01}, "certifies at most 0.0246"),
    ],
)
def test_invalid_options_raise(case, options, message):
    with pytest.raises(brittle.InputError, match=message):
        brittle.certify(case.logits, case.data, 0.1, **options)


@pytest.mark.parametrize("run", [brittle.certify, lambda *arguments: brittle.audit(*arguments, certify=True)])
def test_unsupported_models_raise(case, run):
    with pytest.raises(brittle.InputError, match="uses sin: certify it by randomised smoothing"):
        run(lambda x: case.logits(x.sin()), case.data, 0.1)
    with pytest.raises(brittle.InputError, match="is random"):
        run(lambda x: case.logits(x + 0.1 * torch.randn_like(x)), case.data, 0.1)


def test_audit_bounds_coincide_on_linear_model(case, tmp_path):
    eps = [case.ball.eps / 50, case.ball.eps]
    result = brittle.audit(case.logits, case.data, eps, effort="quick", certify=True, out=tmp_path)
    assert result.certified.equal(case.robust)
    assert result.certified_accuracy == result.robust_accuracy
    assert "and on exactly" in str(result)
    page, proved = (tmp_path / "report.html").read_text(encoding="utf-8"), int(case.robust.sum())
    for message in (f"Proved: {proved}<", "Undecided: 0<", f"Broken: {11 - proved}<", "Wrong when clean: 1<"):
        assert message in page
    assert ",robust,certified," in (tmp_path / "images.csv").read_text(encoding="utf-8")
    assert read_record(tmp_path).proofs == result.record.proofs
    with pytest.raises(brittle.InputError, match="differs in `certify`"):
        brittle.audit(case.logits, case.data, eps, effort="quick", out=tmp_path)


@pytest.mark.parametrize(
    "options", [{"target": 2}, {"eight_bit": True}, {"access": "scores", "queries": 400}]
)
def test_audit_certificates_follow_threat_model(case, options):
    result = brittle.audit(case.logits, case.data, case.ball.eps, effort="quick", certify=True, **options)
    assert (result.certified >= case.robust).all()
    assert (result.certified <= result.robust).all()
    assert "target" not in options or result.certified.sum() > case.robust.sum()


def classify_with_hidden_region(x):
    """Class 1 wins only within an L1 distance of 0.01 from 0.55. Elsewhere the gradient leads away."""
    distance = (x - 0.55).abs().sum((1, 2, 3))
    logit = 100 * (0.02 - distance).relu() - 1 + 0.1 * (0.55 - x).sum((1, 2, 3))
    return torch.stack([torch.zeros_like(logit), logit], 1)


HIDDEN_REGION_IMAGES = torch.tensor([0.5, 0.1, 0.4]).view(3, 1, 1, 1).repeat(1, 1, 2, 2)


def test_unproved_subdomains_seed_the_attack():
    result = brittle.certify(classify_with_hidden_region, HIDDEN_REGION_IMAGES, 0.1)
    assert result.record.broken == [True, False, False]
    assert result.certified.tolist() == [False, True, True]


@pytest.mark.parametrize(
    ("options", "is_seeded"), [({}, True), ({"access": "scores", "queries": 100}, False)]
)
def test_audit_records_the_examples_from_seeds(options, is_seeded):
    x = HIDDEN_REGION_IMAGES
    result = brittle.audit(classify_with_hidden_region, x, [0.1, 0.12], certify=True, **options)
    assert result.certified.tolist() == [False, True, True]
    assert list(result.curves["linf"].values())[-2:] == [2 / 3 if is_seeded else 1] * 2
    assert [stage.broken for stage in result.record.stages if stage.id == "proof_seeds"] == [1] * is_seeded
    assert classify_with_hidden_region(result.adversarial).argmax(1).tolist() == [is_seeded, 0, 0]


def test_certified_and_broken_image_raises_contradiction(case, monkeypatch, tmp_path):
    monkeypatch.setattr(
        Certifier, "_compute_bounds", lambda self, x, rows, *_: (None, -torch.ones(rows.shape[:2]))
    )
    with pytest.raises(Contradiction, match=r"is proved robust at .* yet has a verified adversarial example"):
        brittle.audit(case.logits, case.data, case.ball.eps, effort="quick", certify=True, out=tmp_path)
    assert not (tmp_path / "result.json").exists()


def test_inconsistent_stored_result_is_rejected(case, tmp_path):
    brittle.certify(case.logits, case.data, case.ball.eps).save(tmp_path)
    stored = json.loads((tmp_path / "result.json").read_text())
    for corruption in ({"certified_accuracy": 1}, {"broken": []}, {"norms": []}):
        (tmp_path / "result.json").write_text(json.dumps(stored | corruption))
        with pytest.raises(brittle.InputError, match="damaged"):
            write_report(tmp_path)


@pytest.fixture
def shard_control(monkeypatch, three_shards):
    """Make the shard `index` raise `error`, and record the other shards that run in `log`."""
    state = SimpleNamespace(index=None, error=None, log=[])
    read_shard = CertificationTask._read_shard

    def read_or_raise(self, index):
        if index == state.index:
            raise state.error
        state.log.append(index)
        return read_shard(self, index)

    monkeypatch.setattr(CertificationTask, "_read_shard", read_or_raise)
    return state


def get_reproducible_fields(result):
    return result.record.model_dump(
        exclude={"seconds": True, "provenance": True, "stages": {"__all__": {"seconds"}}}
    )


@pytest.mark.parametrize(("method", "noise"), [("auto", 0), ("smoothing", 0), ("smoothing", 0.05)])
def test_resumed_run_equals_uninterrupted_run(problem, shard_control, tmp_path, method, noise):
    def model(x):
        return problem.model(x + noise * torch.randn_like(x) if noise else x)

    options = {"eps": [0.01, 0.04], "method": method, "samples": 50 if method == "smoothing" else None}
    expected = brittle.certify(model, problem.data, **options)
    shard_control.index, shard_control.error = 2, KeyboardInterrupt
    with pytest.raises(KeyboardInterrupt):
        brittle.certify(model, problem.data, **options, out=tmp_path)
    shard_control.index, shard_control.log = None, []
    resumed = brittle.certify(model, problem.data, **options, out=tmp_path)
    assert shard_control.log == [2]
    assert get_reproducible_fields(resumed) == get_reproducible_fields(expected)
    assert type(brittle.load_result(tmp_path)) is type(expected)


@pytest.mark.parametrize("method", ["auto", "smoothing"])
def test_time_limit_reports_finished_shards_only(problem, shard_control, monkeypatch, tmp_path, method):
    expected = brittle.certify(problem.model, problem.data, 0.04, method=method)
    shard_control.log.clear()
    # The clock advances by an hour when the second shard starts.
    monkeypatch.setattr(
        runner, "time", SimpleNamespace(monotonic=lambda: 3600.0 * (len(shard_control.log) > 1))
    )
    partial = brittle.certify(problem.model, problem.data, 0.04, method=method, out=tmp_path, time_limit=60)
    assert not partial.complete
    assert partial.record.per_image.index == list(range(30))
    assert partial.certified.equal(expected.certified[:30])
    resumed = brittle.certify(problem.model, problem.data, 0.04, method=method, out=tmp_path)
    assert get_reproducible_fields(resumed) == get_reproducible_fields(expected)


@pytest.mark.parametrize(
    ("first", "changes"),
    [
        ({}, {"eps": 0.02, "method": "crown", "branches": 8, "scale": [0.5], "limit": 10, "seed": 1}),
        ({"method": "smoothing"}, {"sigma": 0.5, "samples": 200, "alpha": 0.01, "clip": True}),
    ],
)
def test_directory_of_different_run_requires_overwrite(problem, tmp_path, first, changes):
    options = {"eps": 0.01, "out": tmp_path} | first
    brittle.certify(problem.model, problem.data, **options)
    for name, value in changes.items():
        with pytest.raises(brittle.InputError, match=f"differs in .*`{name}`"):
            brittle.certify(problem.model, problem.data, **options | {name: value})
    result = brittle.certify(problem.model, problem.data, **options | {name: value}, overwrite=True)
    assert brittle.load_result(tmp_path).record == result.record
