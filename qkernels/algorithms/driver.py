"""Quantizing a model in place."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from qkernels.algorithms import allocation
from qkernels.algorithms.at_once import AtOnce
from qkernels.algorithms.blockwise import Blockwise
from qkernels.algorithms.calls import evaluating, record
from qkernels.algorithms.job import Job, Made, Store
from qkernels.algorithms.recipe import Request, checked_request, data_needed_for, is_plain, needs_data
from qkernels.algorithms.schedule import groups_of
from qkernels.formats import Format, as_format, check_rotation
from qkernels.model import layers
from qkernels.model.finding import Site, find_layers, warn_of_misses
from qkernels.model.language import model_bytes
from qkernels.model.report import LayerReport, Report
from qkernels.model.spared import FloatIfSaved, QuantizeIfSaved, used_to_stay_float
from qkernels.nn import Linear, QuantizedLayer, stored
from qkernels.tensor_like import warn_caller

DEFAULT_SKIP = (layers.HEAD,)


def _checked_skip(skip: str | Iterable[str] | None) -> tuple[str, ...]:
    patterns = (skip,) if isinstance(skip, str) else tuple(skip or ())
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise TypeError(f"quantize_model: skip holds a {type(pattern).__name__}; it must hold names")
    return patterns


def _warn_if_mostly_float(model: torch.nn.Module, before: int) -> None:
    others = [module for module in model.modules() if not isinstance(module, QuantizedLayer)]
    left = layers.nbytes(tensor for module in others for tensor in module.parameters(recurse=False))
    if left > before / 2:
        warn_caller(
            f"quantize_model: {left / before:.0%} of the model's bytes stay float; report.skipped says why"
        )


def quantize_model(
    model: torch.nn.Module,
    weight: Format | str | Sequence[Format | str],
    input: Format | str | None = None,
    *,
    calibrate: Callable[[Any], object] | None = None,
    smooth: float | str | None = None,
    static: bool = False,
    simulate: bool = False,
    skip: str | Iterable[str] = DEFAULT_SKIP,
    embedding: Format | str | None = None,
    fold: bool = False,
    rounding: str = "nearest",
    rotate: int | str | None = None,
    overrides: Mapping[str, Mapping[str, Any]] | None = None,
    bits: float | None = None,
) -> Report:
    """Replaces the model's linear layers and experts with those of :mod:`qkernels.nn`, in place.

    Every layer is checked and tried before the first is replaced, so a refusal leaves the model as it was.
    From then on, Ctrl-C waits for the last layer.

    Args:
        weight: the weights' format or, with ``bits``, a list of them.
        input: the inputs' format, or None to leave them as floats.
        calibrate: a function that runs the model on your data. It is called once, as ``calibrate(model)``, in
            evaluation mode and without gradients. Under ``torch.distributed``, every rank must call this.
            With ``rounding``, ``rotate`` or ``bits``, its calls of the model are recorded and made again
            later. Some then return a placeholder, and if it uses one, it is called a second time.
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
        rounding: ``"nearest"``; ``"search"``, which picks each block's scale and zero point for the least
            error; or ``"gptq"``, which also carries each column's error into the rest, and needs
            ``calibrate``. With ``smooth`` or ``rotate`` at ``"auto"``, it aims at the float model's output.
        rotate: the size of a Hadamard rotation of each weight and its input, or ``"auto"`` to choose one, or
            none, for each layer.
        overrides: patterns as in ``skip``, each with a dict of ``weight``, ``input``, ``smooth``,
            ``rounding`` or ``rotate`` for the layers that it matches. The last match wins.
        bits: the most bits that a quantized weight may take on average, scales and zero points included. Each
            layer gets the format that harms the model's output least within that.

    Returns:
        What was done to each layer, and what was skipped and why. It prints as a table.
    """
    layers.check_model("quantize_model", model)
    request = checked_request(
        weight,
        input,
        smooth=smooth,
        static=static,
        simulate=simulate,
        embedding=embedding,
        fold=fold,
        rounding=rounding,
        rotate=rotate,
        overrides=overrides,
        bits=bits,
    )
    return fulfil(model, request, calibrate, skip, Store())


def _check_calibrate(request: Request, calibrate: object) -> None:
    if calibrate is None and (asked := next(filter(None, map(data_needed_for, request.recipes)), None)):
        raise ValueError(
            f"quantize_model: {asked} needs calibrate, a function that runs the model on your data"
        )
    if calibrate is not None and (not callable(calibrate) or inspect.isgeneratorfunction(calibrate)):
        raise TypeError(
            f"quantize_model: calibrate is a {type(calibrate).__name__} that cannot be run; it must be a "
            "plain function such as `lambda model: model(batch)`"
        )


def _check_job(job: Job, request: Request) -> None:
    for pattern in request.overrides:
        if not any(layers.matches(name, pattern) for site in job.sites.values() for name in site.names):
            warn_caller(f"quantize_model: {pattern!r} in overrides matches no layer to quantize")
    for name, recipe in job.recipes.items():
        site = job.sites[name]
        if site.table and as_format(request.changes_for(site).get("weight", recipe.weight)) != recipe.weight:
            warn_caller(
                f"quantize_model: {name!r} shares the codes of {site.table!r}, so its weight in overrides "
                "is not used; override that table's"
            )
        if isinstance(recipe.rotate, int):
            for weight in allocation.weights_of(job.model.get_submodule(name)):
                with layers.naming(name):
                    check_rotation("rotate", recipe.rotate, weight.shape[-1])


def _method(job: Job, request: Request) -> AtOnce | Blockwise:
    """Runs ``calibrate``, and gives ``job`` its formats if they are to be allocated."""
    is_blockwise = not all(map(is_plain, job.recipes.values()))
    free = [
        n for n, site in job.sites.items() if not site.table and "weight" not in request.changes_for(site)
    ]
    if request.bits is not None:
        allocation.spare_bits(job, free, request.formats, request.bits)  # To refuse before any data runs.
    calls, traces = [], []  # type: ignore[var-annotated]
    if job.calibrate is not None and (is_blockwise or request.bits is not None):
        names = [n for n in job.sites if not isinstance(job.model.get_submodule(n), torch.nn.Embedding)]
        with evaluating(job.model), job.store.running():
            calls, traces = record(job.model, names, job.calibrate)
        if not any(trace.reads for trace in traces) and any(map(needs_data, job.recipes.values())):
            raise ValueError(
                "quantize_model: calibration never reached any layer; calibrate must call the model"
            )
        job = job._replace(calibrate=lambda _: [call() is None for call in calls])
    if request.bits is not None:
        groups = (tuple(n for n in group if n in free) for group in groups_of(free, traces))
        chosen = allocation.allocate(job, list(filter(None, groups)), request.formats, request.bits, calls)
        job.recipes.update({name: job.recipes[name]._replace(weight=chosen[name]) for name in free})
    return Blockwise(job, calls, traces) if is_blockwise else AtOnce(job)


def _make(method: AtOnce | Blockwise, store: Store) -> dict[str, Made]:
    made: dict[str, Made] = {}
    for step in layers.progress(range(len(method.steps)), method.doing, method.unit):
        names = method.steps[step]
        with store.loaded(names):
            if (own := store.saved(names)) is not None:
                method.resume(step, own)
            else:
                own = store.keep(method.quantize(step))
        made |= own
    return made


def _convert(job: Job, site: Site, made: Made) -> tuple[torch.nn.Module, LayerReport]:
    module: Any = job.model.get_submodule(site.name)
    layer, recipe = made.build(), job.recipes[site.name]
    size, float_size = layer.nbytes, model_bytes(module)
    count = sum(weight.numel() for weight in allocation.weights_of(module))
    shares = None if site.table == site.name else site.table
    if shares is not None:
        first: Any = job.model.get_submodule(shares)
        stored.set_weight(layer, first.weight)
        size, float_size = size - layer.weight.nbytes, float_size - module.weight.nbytes
    is_untied = site.tied_to and not site.table and layer.weight is not module.weight
    return layer, LayerReport(
        name=site.name,
        weight=recipe.weight,
        input=None if isinstance(layer, torch.nn.Embedding) else recipe.input,
        bytes=size,
        float_bytes=float_size,
        untied_from=site.tied_to if is_untied else None,
        shares=shares,
        weights=count,
        bits=allocation.stored_bits(module, recipe.weight) / count,
        **made.outcome._asdict(),
    )


def fulfil(
    model: torch.nn.Module,
    request: Request,
    calibrate: Callable[[Any], object] | None,
    skip: str | Iterable[str] | None,
    store: Store,
) -> Report:
    """:func:`quantize_model`, for a model whose weights are in ``store``."""
    _check_calibrate(request, calibrate)
    has_tables, skip = request.embedding is not None, _checked_skip(skip)
    found = find_layers(model, skip, tables=has_tables, simulate=request.simulate)
    warn_of_misses("quantize_model", model, skip, found)
    (sites, skipped), before = found, model_bytes(model)
    new = tuple(site.names for site in sites if used_to_stay_float(model.get_submodule(site.name)))

    def allow_for_spared() -> None:
        if new:
            model.register_load_state_dict_pre_hook(FloatIfSaved(new))
        if found.spared:
            hook = QuantizeIfSaved(
                found.spared, request.recipe.weight, request.recipe.input, request.simulate
            )
            model.register_load_state_dict_pre_hook(hook)

    if not sites:
        allow_for_spared()
        return Report((), skipped, before, before)

    by_name = {site.name: site for site in sites}
    job = Job(model, by_name, request.recipes_for(by_name), calibrate, request.simulate, request.fold, store)
    _check_job(job, request)
    method = _method(job, request)
    made, rows = _make(method, store), dict[int, LayerReport]()

    def convert(index: int) -> torch.nn.Module:
        layer, rows[index] = _convert(job, sites[index], made[sites[index].name])
        return layer

    def finish() -> None:
        if method.folding is not None:
            method.folding.finish()
        allow_for_spared()

    remedy = "to finish, call quantize_model again with the same arguments"
    # A second call would calibrate on the outputs of the quantized layers, or miss a tie to one.
    if any(map(needs_data, request.recipes)) or has_tables or request.bits is not None:
        remedy = "load the float model again, and call quantize_model on that"
    layers.replace_all(model, [site.names for site in sites], convert, remedy, finish=finish)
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
