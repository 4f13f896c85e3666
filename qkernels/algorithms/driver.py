"""Quantizing a model in place."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch

from qkernels.algorithms.recipe import Recipe, checked_recipe, needs_data
from qkernels.algorithms.smoothing import Choice, Tuner
from qkernels.algorithms.statistics import Observation, observe
from qkernels.formats import Format
from qkernels.model import layers
from qkernels.model.report import LayerReport, Report
from qkernels.nn import Linear

DEFAULT_SKIP = ("lm_head",)


def _checked_skip(model: torch.nn.Module, skip: str | Iterable[str] | None) -> tuple[str, ...]:
    patterns = (skip,) if isinstance(skip, str) else tuple(skip or ())
    names = [name for name, _ in model.named_modules(remove_duplicate=False)]
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise TypeError(f"quantize_model: skip holds a {type(pattern).__name__}; it must hold names")
        if pattern not in DEFAULT_SKIP and not any(layers.matches(name, pattern) for name in names):
            warnings.warn(f"quantize_model: {pattern!r} in skip matches no module", stacklevel=3)
    return patterns


def _check_observation(observation: Observation, recipe: Recipe) -> None:
    if not bool(observation.amax.isfinite().all()):
        raise ValueError("its input held NaN or Inf during calibration")
    if not observation.reached and needs_data(recipe):
        raise ValueError("calibration never reached it; run data through it, or name it in skip")


def quantize_model(
    model: torch.nn.Module,
    weight: Format | str,
    input: Format | str | None = None,
    *,
    calibrate: Callable[[Any], object] | None = None,
    smooth: float | str | None = None,
    static: bool = False,
    simulate: bool = False,
    skip: str | Iterable[str] = DEFAULT_SKIP,
) -> Report:
    """Replaces the model's linear layers with :class:`qkernels.nn.Linear`, in place.

    Every layer is checked and tried before the first is replaced, so a refusal leaves the model as it was.

    Args:
        weight: the weights' format.
        input: the inputs' format, or None to leave them as floats.
        calibrate: a function that runs the model on your data. It is called once, as ``calibrate(model)``, in
            evaluation mode and without gradients. Under ``torch.distributed``, every rank must call this.
        smooth: SmoothQuant's alpha, or ``"auto"`` to search it for each layer. Needs ``calibrate``.
        static: fix each input's scale from the data. Needs ``calibrate``, and an input format with one scale
            for the whole tensor.
        simulate: keep the float weights, trainable, and round on each call.
        skip: modules to leave alone, by glob patterns that match whole parts of their dotted names.

    Returns:
        What was done to each layer, and what was skipped and why. It prints as a table.
    """
    layers.check_model("quantize_model", model)
    recipe = checked_recipe(weight, input, smooth, static)
    if calibrate is None and needs_data(recipe):
        asked = "static=True" if static else f"smooth={smooth!r}"
        raise ValueError(
            f"quantize_model: {asked} needs calibrate, a function that runs the model on your data"
        )
    if calibrate is not None and (not callable(calibrate) or inspect.isgeneratorfunction(calibrate)):
        raise TypeError(
            f"quantize_model: calibrate is a {type(calibrate).__name__} that cannot be run; it must be a "
            "plain function such as `lambda model: model(batch)`"
        )
    sites, skipped = layers.find_layers(model, _checked_skip(model, skip))
    if not sites:
        reasons = "".join(f"; {name}: {reason}" for name, reason in list(skipped.items())[:3])
        warnings.warn(f"quantize_model: no layer was quantized{reasons}", stacklevel=2)
        return Report((), skipped)

    observations = {} if calibrate is None else observe(model, [site.name for site in sites], calibrate)
    for name, observation in observations.items():
        with layers.naming(name):
            _check_observation(observation, recipe)

    def tuner(site: layers.Site) -> Tuner:
        return Tuner(model.get_submodule(site.name), recipe, observations.get(site.name))

    # The trials are thrown away and the winners built again: keeping them would hold a second, smaller model.
    choices = []
    for site in layers.progress(sites, "Searching" if smooth == "auto" else "Measuring"):
        with layers.naming(site.name):
            choices.append(tuner(site).choose())

    def convert(site: layers.Site, choice: Choice, error: float) -> LayerReport:
        source = tuner(site)
        layer = source.build(choice, bool(simulate))
        layers.replace(model, site.names, layer)
        input_amax = None if source.observation is None else source.observation.amax
        factors = source.factors(choice)
        return LayerReport(
            name=site.name,
            weight=recipe.weight,
            input=recipe.input,
            alpha=choice.alpha,
            clip=choice.clip if static else None,
            error=error,
            bytes=layer.nbytes,
            float_bytes=sum(parameter.nbytes for parameter in source.module.parameters()),
            untied_from=None if layer.weight is source.module.weight else site.tied_to,
            input_amax=input_amax,
            smoothed_amax=input_amax if input_amax is None or factors is None else input_amax / factors,
        )

    try:
        plan = list(zip(sites, choices, strict=True))
        return Report(
            tuple(convert(site, *chosen) for site, chosen in layers.progress(plan, "Quantizing")), skipped
        )
    finally:
        layers.disable_fused_paths(model)


def freeze(model: torch.nn.Module) -> torch.nn.Module:
    """Turns each simulated layer into the real one that it simulates, in place, and returns the model."""
    layers.check_model("freeze", model)
    sites = [
        names
        for module, names in layers.names_by_module(model).items()
        if isinstance(module, Linear) and module.simulate
    ]
    for names in sites:
        if layers.is_sharded(model.get_parameter(f"{names[0]}.weight")):
            raise ValueError(
                f"freeze: layer {names[0]!r} is sharded; load its full state into an unsharded model"
            )
    for names in layers.progress(sites, "Quantizing"):
        simulated: Any = model.get_submodule(names[0])
        layers.replace(model, names, simulated.frozen())
    return model
