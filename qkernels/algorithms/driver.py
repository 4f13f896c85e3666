"""Quantizing a model in place."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch

from qkernels.algorithms.recipe import Recipe, checked_recipe, needs_data
from qkernels.algorithms.smoothing import Tuner
from qkernels.algorithms.statistics import Observation, observe
from qkernels.formats import Format
from qkernels.model import layers
from qkernels.model.language import model_bytes
from qkernels.model.report import LayerReport, Report
from qkernels.model.spared import QuantizeIfSaved
from qkernels.nn import Linear

DEFAULT_SKIP = (layers.HEAD,)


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


def _warn_if_mostly_float(model: torch.nn.Module, before: int) -> None:
    others = [module for module in model.modules() if not isinstance(module, Linear)]
    left = layers.nbytes(tensor for module in others for tensor in module.parameters(recurse=False))
    if left > before / 2:
        warnings.warn(
            f"quantize_model: {left / before:.0%} of the model's bytes stay float; report.skipped says why",
            stacklevel=3,
        )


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
    From then on, Ctrl-C waits for the last layer.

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
            ``"lm_head"`` also stands for output embeddings of any other name.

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
    skip = _checked_skip(model, skip)
    sites, skipped = layers.find_layers(model, skip)
    before = model_bytes(model)

    def allow_for_spared() -> None:
        if spared := layers.spared_sites(model, skip):
            hook = QuantizeIfSaved(spared, recipe.weight, recipe.input, bool(simulate))
            model.register_load_state_dict_pre_hook(hook)

    if not sites:
        allow_for_spared()
        reasons = "".join(f"; {name}: {reason}" for name, reason in list(skipped.items())[:3])
        warnings.warn(f"quantize_model: no layer was quantized{reasons}", stacklevel=2)
        return Report((), skipped, before, before)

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

    rows: dict[int, LayerReport] = {}

    def convert(index: int) -> Linear:
        site, (choice, error) = sites[index], choices[index]
        source = tuner(site)
        layer = source.build(choice, bool(simulate))
        input_amax = None if source.observation is None else source.observation.amax
        factors = source.factors(choice)
        rows[index] = LayerReport(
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
        return layer

    remedy = "to finish, call quantize_model again with the same arguments"
    if needs_data(recipe):  # A second call would calibrate on the outputs of the quantized layers.
        remedy = "load the float model again, and call quantize_model on that"
    layers.replace_all(model, [site.names for site in sites], convert, remedy)
    allow_for_spared()
    _warn_if_mostly_float(model, before)
    return Report(tuple(rows.values()), skipped, model_bytes(model), before)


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

    def frozen(index: int) -> Linear:
        simulated: Any = model.get_submodule(sites[index][0])
        layer: Linear = simulated.frozen()
        return layer

    layers.replace_all(model, sites, frozen, "to finish, call freeze again")
    return model
