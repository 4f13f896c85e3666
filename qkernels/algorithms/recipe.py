"""What ``quantize_model`` was asked for, checked, and what that comes to for each layer."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from qkernels.algorithms.rounding import ROUNDERS
from qkernels.formats import Format, as_format, check_choice, check_rotation, is_integer
from qkernels.model import layers
from qkernels.model.finding import Site
from qkernels.nn import check_static
from qkernels.nn.static import has_tensor_scale

AUTO = "auto"
OVERRIDABLE = ("weight", "input", "smooth", "rounding", "rotate")
Overrides = Mapping[str, Mapping[str, Any]]


class Recipe(NamedTuple):
    """The arguments of ``quantize_model`` that decide what a layer becomes."""

    weight: Format
    input: Format | None
    smooth: float | str | None
    static: bool
    rounding: str = "nearest"
    rotate: int | str | None = None


def checked_recipe(
    weight: Format | str,
    input: Format | str | None,
    smooth: Any,
    static: bool,
    rounding: str = "nearest",
    rotate: Any = None,
) -> Recipe:
    input = None if input is None else as_format(input)
    if smooth is not None and not (isinstance(smooth, str) and smooth == AUTO):
        if isinstance(smooth, bool) or not isinstance(smooth, numbers.Real) or not 0 <= float(smooth) <= 1:
            raise ValueError(f"smooth is {smooth!r}; it must be an alpha from 0 to 1, 'auto' or None")
        smooth = float(smooth)
    if static:
        check_static(input)
    check_choice("rounding", rounding, ROUNDERS)
    if is_integer(rotate):
        check_rotation("rotate", int(rotate), cols=0)
        rotate = None if rotate == 1 else int(rotate)
    elif rotate is not None and not (isinstance(rotate, str) and rotate == AUTO):
        raise ValueError(f"rotate is {rotate!r}; it must be a Hadamard size such as 64, 'auto' or None")
    return Recipe(as_format(weight), input, smooth, bool(static), rounding, rotate)


def data_needed_for(recipe: Recipe) -> str | None:
    """The argument that cannot do without calibration data, if there is one."""
    if recipe.static:
        return "static=True"
    if recipe.smooth is not None:
        return f"smooth={recipe.smooth!r}"
    return f"rounding={recipe.rounding!r}" if ROUNDERS[recipe.rounding].needs_products else None


def needs_data(recipe: Recipe) -> bool:
    return data_needed_for(recipe) is not None


def aims(recipe: Recipe) -> bool:
    """Whether to aim at the float model's output. It nearly doubles the time, so it goes with auto."""
    return ROUNDERS[recipe.rounding].needs_products and AUTO in (recipe.smooth, recipe.rotate)


def is_plain(recipe: Recipe) -> bool:
    """Whether one look at the float model is all that this recipe takes."""
    return recipe.rounding == "nearest" and recipe.rotate is None


def _changed(recipe: Recipe, changes: Mapping[str, Any]) -> Recipe:
    arguments = {**recipe._asdict(), **changes}
    # An input that is overridden to stay float, or to a format with many scales, has no scale to fix.
    input = None if arguments["input"] is None else as_format(arguments["input"])
    return checked_recipe(**{**arguments, "static": recipe.static and has_tensor_scale(input)})


def _checked_overrides(recipe: Recipe, overrides: Overrides | None) -> Overrides:
    if overrides is not None and not isinstance(overrides, Mapping):
        raise TypeError(f"overrides is a {type(overrides).__name__}; it must map patterns to dicts")
    for pattern, changes in (overrides or {}).items():
        if not isinstance(pattern, str) or not isinstance(changes, Mapping):
            raise TypeError(
                f"overrides holds {pattern!r}: {changes!r}; it must map patterns to dicts, as in "
                "{'down_proj': {'weight': 'int8'}}"
            )
        try:
            for key in changes:
                check_choice("a key", key, OVERRIDABLE)
            _changed(recipe, changes)
        except (ValueError, TypeError) as error:
            raise type(error)(f"overrides[{pattern!r}]: {error}") from None
    return overrides or {}


class Request(NamedTuple):
    """The arguments for a whole model. With ``bits``, ``recipe`` has the first of ``formats``."""

    recipe: Recipe
    formats: tuple[Format, ...]
    bits: float | None
    overrides: Overrides
    embedding: Format | None
    simulate: bool
    fold: bool

    @property
    def recipes(self) -> list[Recipe]:
        """All that a linear layer may get."""
        plain = [self.recipe._replace(weight=format) for format in self.formats]
        return [_changed(recipe, changes) for recipe in plain for changes in ({}, *self.overrides.values())]

    @property
    def uses_data(self) -> bool:
        """Whether calibration data would change the result."""
        return self.bits is not None or any(needs_data(r) or not is_plain(r) for r in self.recipes)

    def changes_for(self, site: Site) -> Mapping[str, Any]:
        matching = (c for p, c in self.overrides.items() if any(layers.matches(n, p) for n in site.names))
        return [{}, *matching][-1]

    def recipes_for(self, sites: Mapping[str, Site]) -> dict[str, Recipe]:
        """A table is never transformed, and a head that shares its codes follows it."""
        recipes = {name: _changed(self.recipe, self.changes_for(site)) for name, site in sites.items()}
        for name, site in sites.items():
            if site.table is not None and self.embedding is not None:
                table = _changed(
                    self.recipe._replace(weight=self.embedding), self.changes_for(sites[site.table])
                )
                # Its rows are read one at a time, so no column can make up for another's error.
                rounding = "nearest" if table.rounding == "nearest" else "search"
                recipes[name] = recipes[name]._replace(
                    weight=table.weight, rounding=rounding, smooth=None, rotate=None
                )
        return recipes


def checked_request(
    weight: Format | str | Sequence[Format | str],
    input: Format | str | None = None,
    *,
    smooth: Any = None,
    static: bool = False,
    simulate: bool = False,
    embedding: Format | str | None = None,
    fold: bool = False,
    rounding: str = "nearest",
    rotate: Any = None,
    overrides: Overrides | None = None,
    bits: Any = None,
) -> Request:
    """Takes the arguments of ``quantize_model``, and checks all that it can without the model."""
    is_list = isinstance(weight, (list, tuple))
    if bits is not None:
        if isinstance(bits, bool) or not isinstance(bits, numbers.Real) or not 0 < float(bits) < math.inf:
            raise ValueError(f"bits is {bits!r}; it must be a positive number, such as 4.0")
        if not is_list or not weight:
            raise ValueError(f"bits needs a list of formats to choose from, but weight is {weight!r}")
    elif is_list:
        raise TypeError(f"weight is {weight!r}; a list of formats needs bits, the mean size to keep within")
    formats = tuple(map(as_format, weight if is_list else [weight]))  # type: ignore[arg-type]
    recipe = checked_recipe(formats[0], input, smooth, static, rounding, rotate)
    request = Request(
        recipe,
        formats,
        None if bits is None else float(bits),
        _checked_overrides(recipe, overrides),
        None if embedding is None else as_format(embedding),
        bool(simulate),
        bool(fold),
    )
    if fold and all(recipe.smooth is None for recipe in request.recipes):
        raise ValueError("quantize_model: fold=True needs smooth, an alpha from 0 to 1 or 'auto'")
    if simulate and embedding is not None:
        raise ValueError("quantize_model: an embedding cannot be simulated; quantize it after freeze")
    if simulate and any(recipe.rounding != "nearest" for recipe in request.recipes):
        raise ValueError(
            "quantize_model: a simulated layer rounds on each call, so rounding must be 'nearest'"
        )
    return request
