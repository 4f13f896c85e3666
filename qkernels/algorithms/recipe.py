"""What ``quantize_model`` was asked for, checked."""

from __future__ import annotations

import numbers
from typing import Any, NamedTuple

from qkernels.formats import Format, as_format
from qkernels.nn import check_static


class Recipe(NamedTuple):
    """The arguments of ``quantize_model`` that decide what a layer becomes."""

    weight: Format
    input: Format | None
    smooth: float | str | None
    static: bool


def checked_recipe(weight: Format | str, input: Format | str | None, smooth: Any, static: bool) -> Recipe:
    input = None if input is None else as_format(input)
    if smooth is not None and not (isinstance(smooth, str) and smooth == "auto"):
        if isinstance(smooth, bool) or not isinstance(smooth, numbers.Real) or not 0 <= float(smooth) <= 1:
            raise ValueError(f"smooth is {smooth!r}; it must be an alpha from 0 to 1, 'auto' or None")
        smooth = float(smooth)
    if static:
        check_static(input)
    return Recipe(as_format(weight), input, smooth, bool(static))


def needs_data(recipe: Recipe) -> bool:
    return recipe.static or recipe.smooth is not None
