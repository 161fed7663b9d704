"""The task of `brittle.attack`: one attack on one model and data set."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from brittle import attacks
from brittle.attacks.base import get_options
from brittle.attacks.metered import MeteredAttack
from brittle.attacks.zero_gradient import ZeroGradientDistanceProbe, ZeroGradientProbe, has_zero_gradient
from brittle.core.classifier import Classifier
from brittle.core.criterion import ClassificationCriterion
from brittle.core.draws import fork_rng, make_sample_keys
from brittle.core.errors import InputError
from brittle.core.options import compute_code_digest
from brittle.core.probe import Probe
from brittle.core.query_probe import QueryProbe
from brittle.core.statistics import compute_binomial_interval
from brittle.core.verifier import verify_candidates
from brittle.evaluation.attack.base_task import (
    BaseAttackTask,
    check_gradients,
    check_ineffective_count,
    check_randomness,
    to_optional_list,
)
from brittle.evaluation.attack.config import BLACK_BOX_HINT, AttackConfig
from brittle.evaluation.attack.shard_result import AttackShardResult, concatenate_shards
from brittle.evaluation.minimum_norm_search import find_minimum_perturbation
from brittle.evaluation.query_budget import build_query_budget_check
from brittle.models.architectures import build_small_cnn
from brittle.models.search import enable_fast_stem, is_long_search, optimize_for_search
from brittle.models.search.network import share_network
from brittle.runtime.context import CleanPredictions, EvaluationContext
from brittle.runtime.task import ShardRequest, StepCallback, TaskRun
from brittle.schemas.attack import AttackedImages, AttackRecord, AttackSettings, QueryPoint
from brittle.schemas.base import Check, ModelInfo
from brittle.schemas.scale import ScaleInfo
from brittle.transfer import Substitute, craft
from brittle.transfer.guided import GuidedAttack
from brittle.transfer.prior import SurrogatePrior

# Limits on the pool of images from which a decision-based attack starts.
MAX_POOL_IMAGES, MAX_POOL_VALUES = 1000, 2**25
MAX_GRAPH_IMAGE_VALUES = 3 * 64 * 64


@dataclass(frozen=True)
class SubstituteState:
    """A trained substitute model, and the queries that its training took."""

    weights: dict[str, Tensor]
    query_count: int


class AttackTask(BaseAttackTask[AttackRecord, AttackShardResult]):
    kind = "attack"
    shard_type = AttackShardResult

    def __init__(
        self,
        context: EvaluationContext,
        model: Any,
        config: AttackConfig,
        targets: Tensor | None,
        surrogates: Sequence[Classifier],
        surrogate_infos: list[ModelInfo],
    ) -> None:
        super().__init__(context, model, config.name, targets)
        self.config, self._surrogates, self._surrogate_infos = config, surrogates, surrogate_infos
        self.shared_state_type = SubstituteState if isinstance(config.attack, Substitute) else None
        self._is_long = is_long_search(
            config.estimated_step_count * len(context.images), context.images.shape
        )
        if self._benefits_from_graph():
            shared = share_network(context.classifier, model, context.sample_images[:1])
            self.context = replace(context, classifier=shared)
        self._sources: list[Classifier] = []
        self.validate_access(config.access, config.requires_exact_gradients, BLACK_BOX_HINT)
        budget = context.classifier.meter and context.classifier.meter.budget
        if budget and isinstance(config.attack, Substitute) and config.attack.queries > budget // 2:
            raise InputError(
                f"Training a substitute may take {config.attack.queries:,} queries, over half of "
                f"`query_budget={budget}`: pass `queries={budget // 2}`."
            )
        # A short attack detects zero gradients by itself, at no extra cost.
        if (
            config.requires_exact_gradients
            and self._is_long
            and has_zero_gradient(context.classifier, context.sample_images, context.batching)
        ):
            raise self._make_zero_gradient_error()

    def build_settings(self, image_indices: Sequence[int] | None = None) -> AttackSettings:
        config = self.config
        return AttackSettings(
            attack=self.attack_name,
            options=get_options(config.attack),
            code=compute_code_digest(type(config.attack)),
            access=config.access,
            minimises=config.attack.minimises,
            norm=config.norm.name,
            eps=config.eps,
            target=self.serialize_targets(image_indices),
            eight_bit=config.eight_bit,
            seed=config.seed,
            surrogates=self._surrogate_infos,
            scale=None if config.scale is None else ScaleInfo.from_array(config.scale.cpu().numpy()),
        )

    def prepare(self, on_step: StepCallback) -> SubstituteState:
        context, attack, seed = self.context, self.config.attack, self.config.seed
        with fork_rng(context.device, seed):
            substitute, query_count = attack.train_surrogate(
                context.classifier, context.select_evenly(attack.seeds), seed, context.batching, on_step
            )
        weights = substitute.compute_logits.state_dict()
        return SubstituteState({name: tensor.cpu() for name, tensor in weights.items()}, query_count)

    def run_shard(self, request: ShardRequest[AttackShardResult]) -> AttackShardResult:
        context = self.context
        # A stochastic model samples from the global generators, and must sample the same after resuming.
        is_stochastic = any(model.is_stochastic for model in (context.classifier, *self._surrogates))
        seed = self.config.seed + context.shard_ranges[request.index].start
        if is_stochastic:
            # Building a search model also samples, so every shard builds its own.
            self._sources = []
            vars(self).pop("_search_classifier", None)
            vars(self).pop("_search_attack", None)
        initial_query_count = context.classifier.count_queries()
        with fork_rng(context.device, seed) if is_stochastic else nullcontext():
            result = self._attack_shard(request)
        # Building the search model belongs to no image. It is counted once, however often the run resumes.
        if request.index == 0 or is_stochastic:
            query_count = context.classifier.count_queries() - initial_query_count
            counted = len(result.label) + int((result.forward_count + result.verification_count).sum())
            result.verification_count[0] += max(0, query_count - counted)
        if request.index == 0:
            self._validate_gradients(result)
        return AttackShardResult(**{name: column.cpu() for name, column in vars(result).items()})

    def collect_results(self, run: TaskRun[AttackShardResult]) -> AttackShardResult:
        """Return the per-image results of all finished shards, without the images."""
        results = concatenate_shards(run.iterate_shards())
        self._validate_gradients(results)
        return results

    def build_record(
        self, run: TaskRun[AttackShardResult], model_info: ModelInfo | None = None
    ) -> AttackRecord:
        """Pass `model_info` if the model is no longer prepared. The record has no exported examples yet."""
        results = self.collect_results(run)
        image_count, success = len(results.label), results.distance.isfinite()
        distances = results.distance[results.is_attacked].double()
        robust_count = int((results.correct & ~success).sum())
        has_example = results.adversarial_predicted >= 0
        shared_query_count = run.shared_state.query_count if run.shared_state else 0
        forward_count = (
            image_count + shared_query_count + int((results.forward_count + results.verification_count).sum())
        )
        checks = self._run_checks(results)
        return AttackRecord(
            **self.build_common_fields(
                run, results.correct, checks, forward_count, int(results.backward_count.sum())
            ),
            attacked_accuracy=None if self.config.eps is None else robust_count / image_count,
            attacked_interval=None
            if self.config.eps is None
            else compute_binomial_interval(robust_count, image_count),
            attacked=len(distances),
            broken=int(has_example.sum()),
            median_distance=_compute_quantile(distances, 0.5),
            mean_distance=_drop_non_finite(float(distances.mean())),
            model=model_info or self.model_info,
            shared_queries=shared_query_count,
            query_curve=[
                QueryPoint(
                    queries=query_count,
                    lower=_compute_quantile(column, 0.25),
                    median=_compute_quantile(column, 0.5),
                    upper=_compute_quantile(column, 0.75),
                )
                for query_count, column in zip(
                    results.checkpoints.tolist(), results.trace[results.is_attacked].T, strict=True
                )
            ],
            examples=[],
            success=success.tolist(),
            per_image=AttackedImages(
                **self.build_image_columns(run),
                label=results.label.tolist(),
                predicted=results.predicted.tolist(),
                confidence=results.confidence.tolist(),
                correct=results.correct.tolist(),
                adversarial_predicted=to_optional_list(results.adversarial_predicted, has_example),
                adversarial_confidence=to_optional_list(results.adversarial_confidence, has_example),
                distance=to_optional_list(results.distance, success),
                forward=results.forward_count.tolist(),
                backward=results.backward_count.tolist(),
            ),
        )

    def _benefits_from_graph(self) -> bool:
        """Whether the search calls the model often, on images so small that Python's overhead matters."""
        config, is_small = self.config, math.prod(self.context.images.shape) <= MAX_GRAPH_IMAGE_VALUES
        return self._is_long and is_small and config.access != "labels" and config.estimated_step_count > 1

    def _run_checks(self, results: AttackShardResult) -> list[Check]:
        """Look for causes of failure other than robustness."""
        attacked_count, failed = (
            int(results.is_attacked.sum()),
            results.is_attacked & results.distance.isinf(),
        )
        zero_gradient_count = int((failed & results.has_zero_gradient).sum())
        uses_gradients = self.config.access == "gradients" or self.config.uses_transfer
        checks = []
        if uses_gradients:
            checks.append(check_gradients(zero_gradient_count, attacked_count))
        if self.config.access == "scores":
            reason, hint = "had constant scores", "Use label-only or rays, or brittle audit."
            checks.append(
                check_ineffective_count("Scores respond", zero_gradient_count, attacked_count, reason, hint)
            )
        if self.context.classifier.is_stochastic:
            checks.append(check_randomness(not uses_gradients and bool(failed.any())))
        if (meter := self.context.classifier.meter) and meter.budget:
            # Without `eps`, the distance of a successful image is an overestimate too.
            limited = results.is_budget_limited & (failed | (self.config.eps is None))
            reached_count = min(results.forward_count[limited].tolist(), default=0)
            checks.append(build_query_budget_check(meter, int(limited.sum()), reached_count))
        if len(results.checkpoints):
            reason = "had no initial adversarial example at any distance"
            hint = "Allow more queries, and with a target include images of that class in the data."
            count = int((failed & results.trace[:, -1].isinf()).sum())
            checks.append(
                check_ineffective_count("The attack found a start", count, attacked_count, reason, hint)
            )
        return checks

    def _attack_shard(self, request: ShardRequest[AttackShardResult]) -> AttackShardResult:
        context, config, classifier = self.context, self.config, self.context.classifier
        shard = context.shard_ranges[request.index]
        x, labels, source_indices = context.read_batch(shard)
        request.prefetch_next_shard(context.images, context.shard_ranges)
        target = None if self.targets is None else self.targets[shard.start : shard.stop]
        keys, candidates = make_sample_keys(config.seed, source_indices), None
        craft_options = (context.batching, request.on_step, config.attack)
        is_plain = not (config.uses_transfer or classifier.is_stochastic or classifier.search_model)
        if type(config.attack) is attacks.FGSM and is_plain and labels is not None:
            # FGSM's only gradient pass also serves as the clean pass.
            sources, criterion = [enable_fast_stem(classifier)], ClassificationCriterion(labels, target)
            crafted = craft(sources, config.threat_model, criterion, x, keys, *craft_options)
            clean = CleanPredictions.from_outputs([crafted.initial_output], source_indices, labels)
            candidates = crafted.candidates
        else:
            clean = context.predict_clean(x, source_indices, labels)
        criterion = ClassificationCriterion(clean.label, target)
        result = AttackShardResult.from_clean(x, clean, clean.is_adversarial(criterion), target)
        if not len(indices := result.is_attacked.nonzero()[:, 0]):
            return result
        clean_margin = criterion.compute_margin(clean.mean_output)[indices]
        criterion, x, keys = criterion.select(indices), x[indices], keys[indices]
        if candidates is not None:
            candidates = candidates[indices]
            result.forward_count[indices], result.backward_count[indices] = 2, 1
            # One of those two is the clean pass, which the total already includes.
            result.verification_count[indices] = -1
        elif config.uses_transfer:
            sources = self._get_sources(request.shared_state)
            candidates = craft(sources, config.threat_model, criterion, x, keys, *craft_options).candidates
            result.forward_count[indices] = 1
        else:
            probe = self._create_probe(criterion, x, keys, request.on_step)
            return self._run_search(result, indices, probe, clean_margin)
        ball = config.threat_model
        verification = verify_candidates(classifier, ball, criterion, x, candidates, context.batching)
        result.store_successes(indices, verification, candidates)
        # Only a zero gradient leaves an image unchanged.
        result.has_zero_gradient[indices] = (verification.distance == 0) & (ball.radius > 0)
        return result

    def _run_search(
        self, result: AttackShardResult, indices: Tensor, probe: Probe, clean_margin: Tensor
    ) -> AttackShardResult:
        config, x = self.config, probe.x
        if isinstance(config.attack, attacks.MinDistance):
            assert isinstance(probe, ZeroGradientDistanceProbe)
            find_minimum_perturbation(probe, config.attack)
        elif (meter := self.context.classifier.meter) and meter.budget:
            metered = MeteredAttack(self._search_attack, meter, meter.later_count)
            metered.prepare_probe(probe)
            probe.run_attack(metered, probe.make_rows(probe.get_unbroken_indices()))
            result.is_budget_limited[indices] = metered.reached_count is not None
        else:
            probe.run_attack(self._search_attack, probe.make_rows(probe.get_unbroken_indices()))
        verification = probe.verification
        if config.attack.minimises and config.eps is not None:
            is_within_eps = config.threat_model.contains(x, probe.best_point)
            verification = replace(verification, is_adversarial=verification.is_adversarial & is_within_eps)
        result.store_successes(indices, verification, probe.best_point)
        if isinstance(probe, QueryProbe):
            result.forward_count[indices] = probe.query_count
            result.verification_count[indices] = probe.forward_count - probe.query_count
            trace = x.new_zeros(len(result.label), len(probe.checkpoints)).index_copy_(
                0, indices, probe.trace
            )
            return replace(result, trace=trace, checkpoints=indices.new_tensor(probe.checkpoints))
        assert isinstance(probe, ZeroGradientProbe)
        result.forward_count[indices], result.backward_count[indices] = (
            probe.forward_count,
            probe.backward_count,
        )
        result.has_zero_gradient[indices] = probe.has_zero_gradient
        if config.access == "scores" and config.eps:
            # Constant scores carry no more information than a label.
            is_constant = (probe.best_score - clean_margin).abs() <= probe.margin_tolerance
            result.has_zero_gradient[indices] = (
                ~verification.is_adversarial & is_constant & ~result.is_budget_limited[indices]
            )
        return result

    def _create_probe(
        self, criterion: ClassificationCriterion, x: Tensor, keys: Tensor, on_step: StepCallback
    ) -> Probe:
        config, batch = self.config, (criterion, x, keys, self.context.batching, on_step)
        if not config.attack.minimises:
            return ZeroGradientProbe(self._search_classifier, config.threat_model, *batch)
        if config.access != "labels":
            return ZeroGradientDistanceProbe(self._search_classifier, config.norm, *batch, config.eps or 0.0)
        return QueryProbe(
            self.context.classifier,
            config.norm,
            *batch,
            config.eps or 0.0,
            max_queries=config.attack.queries,
            start_pool=self._start_pool,
        )

    @cached_property
    def _search_attack(self) -> Any:
        if not self.config.is_guided:
            return self.config.attack
        ball = self.config.threat_model
        prior = SurrogatePrior.calibrate(self._surrogates, ball, self.context.sample_images)
        return GuidedAttack(prior, ball, self.config.attack)

    @cached_property
    def _search_classifier(self) -> Classifier:
        """The classifier, rewritten for speed if the run is long, and with EOT if it is stochastic."""
        # MinDistance builds its own search model.
        if isinstance(self.config.attack, attacks.MinDistance):
            return self.context.classifier
        return optimize_for_search(self.context.classifier, self.context.sample_images, self._is_long)

    def _get_sources(self, state: SubstituteState | None) -> list[Classifier]:
        """Return the models on which examples are crafted: the substitute in `state`, or the surrogates."""
        if not self._sources:
            context, sources = self.context, self._surrogates
            if state:
                with fork_rng():
                    substitute = build_small_cnn(context.images.shape, context.classifier.class_count)
                substitute.load_state_dict(state.weights)
                substitute.to(context.device).eval().requires_grad_(False)
                sources = [Classifier(substitute, context.classifier.class_count)]
            self._sources = [
                optimize_for_search(source, context.sample_images, self._is_long) for source in sources
            ]
        return self._sources

    @cached_property
    def _start_pool(self) -> Tensor:
        """Images of the target classes if the labels include any, and otherwise of all classes."""
        context, indices = self.context, None
        if self.targets is not None and context.labels is not None:
            indices = torch.isin(context.labels, self.targets.cpu()).nonzero()[:, 0].tolist() or None
        count = min(MAX_POOL_IMAGES, MAX_POOL_VALUES // math.prod(context.images.shape))
        return context.select_evenly(max(1, count), indices)

    def _validate_gradients(self, result: AttackShardResult) -> None:
        if 0 < int(result.is_attacked.sum()) == int(result.has_zero_gradient.sum()):
            raise self._make_zero_gradient_error()

    def _make_zero_gradient_error(self) -> InputError:
        name = self.attack_name
        if self.config.access == "scores":
            return InputError(f"{name} needs scores, and this model's never change: use label-only or rays.")
        source = "the surrogate's" if self.config.uses_transfer else "this model's"
        return InputError(
            f"{name} follows {source} gradients, which are zero on every image tried, "
            f"as after rounding or a saturated softmax: {BLACK_BOX_HINT}."
        )


def _compute_quantile(values: Tensor, fraction: float) -> float | None:
    """Interpolate linearly. `torch.quantile` would return NaN next to an infinite value."""
    if not len(values):
        return None
    rank, ordered = fraction * (len(values) - 1), torch.sort(values).values
    low, high = float(ordered[math.floor(rank)]), float(ordered[math.ceil(rank)])
    return _drop_non_finite(low + (high - low) * (rank % 1))


def _drop_non_finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
