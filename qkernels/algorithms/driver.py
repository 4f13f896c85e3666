"""Quantizing a model in place."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch

from qkernels.algorithms import nearest
from qkernels.algorithms.feeders import Replay
from qkernels.algorithms.folding import Folding
from qkernels.algorithms.recipe import Recipe, checked_recipe, needs_data
from qkernels.algorithms.smoothing import Choice, Tuner
from qkernels.algorithms.statistics import Observation, observe
from qkernels.formats import Format, as_format
from qkernels.model import layers
from qkernels.model.finding import Site, find_layers
from qkernels.model.language import model_bytes
from qkernels.model.report import LayerReport, Report
from qkernels.model.spared import FloatIfSaved, QuantizeIfSaved, used_to_stay_float
from qkernels.nn import Linear, QuantizedLayer, is_linear, stored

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
    others = [module for module in model.modules() if not isinstance(module, QuantizedLayer)]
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
    embedding: Format | str | None = None,
    fold: bool = False,
) -> Report:
    """Replaces the model's linear layers and experts with those of :mod:`qkernels.nn`, in place.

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
        embedding: the format of ``torch.nn.Embedding`` tables, or None to leave them as floats. A head that
            is tied to one shares its codes, even with ``"lm_head"`` in ``skip``, and is not smoothed.
        fold: share the smoothing factors among the layers that read one input, and fold them into the norm or
            linear layer that feeds them, so that the model can be exported. A layer with no such feeder is
            not smoothed. The first calls that ``calibrate`` makes are repeated, to check each fold.

    Returns:
        What was done to each layer, and what was skipped and why. It prints as a table.
    """
    layers.check_model("quantize_model", model)
    recipe = checked_recipe(weight, input, smooth, static)
    if fold and recipe.smooth is None:
        raise ValueError("quantize_model: fold=True needs smooth, an alpha from 0 to 1 or 'auto'")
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
    table_format = None if embedding is None else as_format(embedding)
    if table_format is not None and simulate:
        raise ValueError("quantize_model: an embedding cannot be simulated; quantize it after freeze")
    skip = _checked_skip(model, skip)
    sites, skipped = found = find_layers(model, skip, tables=table_format is not None, simulate=simulate)
    before = model_bytes(model)

    new = tuple(site.names for site in sites if used_to_stay_float(model.get_submodule(site.name)))

    def allow_for_spared() -> None:
        if new:
            model.register_load_state_dict_pre_hook(FloatIfSaved(new))
        if found.spared:
            hook = QuantizeIfSaved(found.spared, recipe.weight, recipe.input, bool(simulate))
            model.register_load_state_dict_pre_hook(hook)

    if not sites:
        allow_for_spared()
        reasons = "".join(f"; {name}: {reason}" for name, reason in list(skipped.items())[:3])
        warnings.warn(f"quantize_model: no layer was quantized{reasons}", stacklevel=2)
        return Report((), skipped, before, before)

    def recipe_of(site: Site) -> Recipe:
        if site.table is None or table_format is None:
            return recipe._replace(smooth=None) if fold else recipe
        return recipe._replace(weight=table_format, smooth=None)

    linear = {site.name: site for site in sites if is_linear(model.get_submodule(site.name))}
    replay = Replay(calibrate) if fold and calibrate is not None else None
    observations = {} if calibrate is None else observe(model, list(linear), replay or calibrate)
    for name, observation in observations.items():
        with layers.naming(name):
            _check_observation(observation, recipe_of(linear[name]) if linear[name].table else recipe)
    folding = None if replay is None else Folding(model, recipe, replay, observations)

    def tuner(site: Site) -> Tuner:
        if folding is not None:
            return Tuner(folding.module(site.name), recipe_of(site), folding.observation(site.name))
        return Tuner(model.get_submodule(site.name), recipe_of(site), observations.get(site.name))

    # The trials are thrown away and the winners built again: keeping them would hold a second, smaller model.
    choices = []
    for site in layers.progress(sites, "Searching" if smooth == "auto" else "Measuring"):
        with layers.naming(site.name):
            if site.name in linear:
                choices.append(tuner(site).choose())
            else:
                choices.append((Choice(None), nearest.error(model.get_submodule(site.name), recipe_of(site))))

    rows: dict[int, LayerReport] = {}

    def convert(index: int) -> torch.nn.Module:
        site, (choice, error) = sites[index], choices[index]
        module: Any = model.get_submodule(site.name)
        layer: Any
        input_amax = factors = None
        if site.name in linear:
            source = tuner(site)
            layer, factors = source.build(choice, bool(simulate)), source.factors(choice)
            input_amax = None if source.observation is None else observations[site.name].amax
            if folding is not None:
                choice, factors = (
                    choice._replace(alpha=folding.alphas.get(site.name)),
                    folding.columns.get(site.name),
                )
        else:
            layer = nearest.build(module, recipe_of(site))
        size, float_size = layer.nbytes, model_bytes(module)
        shares = None if site.table == site.name else site.table
        if shares is not None:
            first: Any = model.get_submodule(shares)
            stored.set_weight(layer, first.weight)
            size, float_size = size - layer.weight.nbytes, float_size - module.weight.nbytes
        rows[index] = LayerReport(
            name=site.name,
            weight=recipe_of(site).weight,
            input=None if isinstance(layer, torch.nn.Embedding) else recipe.input,
            alpha=choice.alpha,
            clip=choice.clip if static and site.name in linear else None,
            error=error,
            bytes=size,
            float_bytes=float_size,
            untied_from=site.tied_to
            if site.tied_to and not site.table and layer.weight is not module.weight
            else None,
            input_amax=input_amax,
            smoothed_amax=input_amax if input_amax is None or factors is None else input_amax / factors,
            shares=shares,
        )
        if folding is not None and len(rows) == len(sites):  # Here, where Ctrl-C still waits.
            folding.finish()
        return layer

    remedy = "to finish, call quantize_model again with the same arguments"
    # A second call would calibrate on the outputs of the quantized layers, or miss a tie to one.
    if needs_data(recipe) or table_format is not None:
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
