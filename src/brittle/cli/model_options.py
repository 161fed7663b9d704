"""Command-line options for loading a model, its defences and its detector."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from typer import Option

from brittle.cli import options
from brittle.core.errors import InputError


@dataclass(frozen=True)
class LoadingOptions:
    weights: Annotated[
        str | None, Option(metavar="FILE", help="Weights for the model: safetensors or a checkpoint.")
    ] = None
    weights_prefix: Annotated[
        str | None, Option(metavar="KEY", help="The key prefix of the weights, if a checkpoint has several.")
    ] = None
    ema: Annotated[
        bool | None, Option("--ema/--no-ema", help="Load a checkpoint's EMA weights, or its plain ones.")
    ] = None
    mean: Annotated[
        str | None, Option(metavar="R,G,B", help="For a model that expects normalised input, with --std.")
    ] = None
    std: Annotated[str | None, Option(metavar="R,G,B", help="See --mean.")] = None
    input_range: Annotated[
        str | None, Option(metavar="0-255", help="For a model that expects pixels in another range.")
    ] = None
    resize_mode: Annotated[
        str | None,
        Option(metavar="NAME", help="How images get the size: crop, squash or letterbox."),
    ] = None
    channel_order: Annotated[
        str | None, Option(metavar="NAME", help="rgb or bgr. --mean and --std are in this order.")
    ] = None
    layout: Annotated[str | None, Option(metavar="NAME", help="The model's axis order: nchw or nhwc.")] = None
    fixed_batch_size: Annotated[
        int | None, Option(metavar="N", help="For a model that accepts only this batch size.")
    ] = None
    classes: Annotated[
        str | None,
        Option(metavar="A,B|FILE", help="The class names in output order, or a file with one per line."),
    ] = None
    prompt: Annotated[
        str | None, Option(metavar="TEXT", help="For clip:NAME. By default 'a photo of a {}.'")
    ] = None
    model_name: Annotated[
        str | None,
        Option(
            "--name",
            "--model-name",
            metavar="TEXT",
            help="The model's name in reports. By default its file's.",
        ),
    ] = None
    trust: options.Trust = False

    def load_model(self, source: str, gradients: bool = True, task: str | None = None) -> Any:
        mean, std = options.parse_numbers("--mean", self.mean), options.parse_numbers("--std", self.std)

        from brittle.models import load_model

        return load_model(
            source,
            weights=self.weights,
            mean=mean,
            std=std,
            input_range=self.input_range,
            classes=self.classes,
            prompt=self.prompt,
            resize_mode=self.resize_mode,  # type: ignore[arg-type]
            channel_order=self.channel_order,  # type: ignore[arg-type]
            layout=self.layout,  # type: ignore[arg-type]
            fixed_batch_size=self.fixed_batch_size,
            weights_prefix=self.weights_prefix,
            ema=self.ema,
            name=self.model_name,
            trust=self.trust,
            gradients=gradients,
            task=task,
        )


@dataclass(frozen=True)
class ClassifierOptions(LoadingOptions):
    threshold: options.Threshold = None
    defence: Annotated[
        list[str] | None,
        Option(
            metavar="NAME[:VALUE]",
            help="An input defence, such as jpeg:75. Several apply in the order given.",
        ),
    ] = None

    def load_model(self, source: str, gradients: bool = True, task: str | None = None) -> Any:
        """Load `source` and apply the `--defence` options."""
        model = super().load_model(source, gradients, task)

        from brittle.defences import defend

        return defend(model, *self.defence) if self.defence else model


@dataclass(frozen=True)
class ModelOptions(ClassifierOptions):
    detector: Annotated[
        str | None,
        Option(
            metavar="FILE[.py:SCORE]",
            help="A detector, which rejects images that score above its threshold: "
            "your own, or one that brittle detect saved.",
        ),
    ] = None
    detector_threshold: Annotated[
        float | None, Option(metavar="T", help="See --detector. Default: the saved detector's, or 0.5.")
    ] = None

    def load_model(self, source: str, gradients: bool = True, task: str | None = None) -> Any:
        """Load `source`, apply its defences, and guard it with `--detector`."""
        if self.detector is None and self.detector_threshold is not None:
            raise InputError("--detector-threshold has no detector to apply to: add --detector.")
        model, threshold = super().load_model(source, gradients, task), self.detector_threshold
        if self.detector is None:
            return model

        from brittle.detectors import storage
        from brittle.models import guard, load_detector

        if self.detector.lower().endswith(storage.SUFFIX):
            detector = storage.load(self.detector, model)
            if threshold is not None and detector.role != "flags":
                raise InputError(f"{detector.name} rejects no image: omit --detector-threshold.")
            detector.threshold = detector.threshold if threshold is None else threshold
            return detector.protected()
        score = load_detector(self.detector, self.trust)
        return guard(model, score) if threshold is None else guard(model, score, threshold)


def load_plain_models(sources: Sequence[str] | None, trust: bool) -> list[Any]:
    """Load auxiliary models, such as surrogates, to which only `--trust` applies."""
    from brittle.models import load_model

    return [load_model(source, trust=trust) for source in sources or []]
