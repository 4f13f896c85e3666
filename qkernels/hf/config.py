"""The ``quantization_config`` of transformers' ``from_pretrained``."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from qkernels.algorithms.driver import DEFAULT_SKIP
from qkernels.formats import Format, as_format
from qkernels.io.pretrained import METHOD
from qkernels.model.language import check_loading_versions
from qkernels.model.report import format_name

check_loading_versions("qkernels.hf")

from transformers.quantizers import register_quantization_config  # noqa: E402
from transformers.utils.quantization_config import QuantizationConfigMixin  # noqa: E402


def _name(format: Format | str | None) -> str | None:
    return None if format is None else format_name(as_format(format))


@register_quantization_config(METHOD)
class QKernelsConfig(QuantizationConfigMixin):
    """Quantizes each weight as it is read, so that the float model is never held.

    The arguments and the result are those of :func:`qkernels.quantize_model` without calibration. A layer
    that the checkpoint lacks, such as a new classifier, stays float so that it can be trained.
    """

    def __init__(
        self,
        weight: Format | str,
        input: Format | str | None = None,
        *,
        embedding: Format | str | None = None,
        skip: str | Iterable[str] | None = DEFAULT_SKIP,
    ) -> None:
        self.quant_method = METHOD
        self.weight, self.input, self.embedding = _name(as_format(weight)), _name(input), _name(embedding)
        self.skip = [skip] if isinstance(skip, str) else list(skip or ())
        if not all(isinstance(pattern, str) for pattern in self.skip):
            raise TypeError(f"QKernelsConfig: skip is {skip!r}; it must hold names")

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], *args: Any, **options: Any) -> Any:
        if "layers" not in config_dict:
            arguments = {name: value for name, value in config_dict.items() if name != "quant_method"}
            return super().from_dict(arguments, *args, **options)
        saved: Any = cls.__new__(cls)  # A saved model's config lists its layers instead.
        vars(saved).update(config_dict)
        return saved
