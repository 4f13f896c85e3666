"""A checkpoint's JSON description, as docs/checkpoints.md defines it.

Stored checkpoints must open in every later release. So formats are spelled out rather than named, and a
checkpoint gets the earliest version whose readers understand all of it.
"""

from __future__ import annotations

import json
import re
import reprlib
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from qkernels.formats import Format
from qkernels.nn import Embedding, GroupedLinear, Linear, QuantizedLayer, stored

FILE = "qkernels.json"
VERSION = 3
MAX_BYTES = 64 * 2**20
WEIGHTS_FILE = re.compile(r"qkernels-[0-9a-f]{16}\.safetensors")
DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}

# All that version 1 can hold. Its readers would call any other element or scale damage.
_FIRST_ELEMENTS = ("int8", "int4", "nf4", "e4m3", "e5m2", "e3m2", "e2m3", "e2m1")
_FIRST_SCALES = ("fp32", "e8m0", "e4m3")
# Keys that versions 2 and 3 add, and what their absence means. Earlier readers would ignore them.
_ADDED_KEYS = {"zero_point": False, "rotate": None, "permute": False, "experts": None, "table": False}


def _field(record: Any, name: str, kind: type) -> Any:
    if not isinstance(record, dict) or name not in record:
        raise ValueError(f"{name!r} is missing")
    if type(record[name]) is not kind:
        raise ValueError(f"{name!r} is {reprlib.repr(record[name])}, not of type {kind.__name__}")
    return record[name]


def _added_field(record: dict[str, Any], name: str, kind: type) -> Any:
    return _field(record, name, kind) if name in record else _ADDED_KEYS[name]


def _record(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    return {name: value for name, value in fields if name not in _ADDED_KEYS or value != _ADDED_KEYS[name]}


def _format(record: Any) -> Format:
    element, scale, rule = (_field(record, name, str) for name in ("element", "scale", "scale_rule"))
    return Format(
        element, _field(record, "block", list), scale, rule, _added_field(record, "zero_point", bool)
    )


def _is_in_version_1(format: Format | None) -> bool:
    return format is None or (
        format.element in _FIRST_ELEMENTS and format.scale in _FIRST_SCALES and not format.zero_point
    )


@dataclass(frozen=True)
class LayerSpec:
    """All that a quantized layer is, but for its tensors.

    Attributes:
        experts: how many matrices a GroupedLinear has.
        table: whether it is an Embedding, of ``out_features`` rows.
    """

    in_features: int
    out_features: int
    bias: bool
    dtype: str
    weight: Format
    input: Format | None
    smooth: bool
    static: bool
    simulate: bool
    rotate: int | None = None
    permute: bool = False
    experts: int | None = None
    table: bool = False

    @classmethod
    def of(cls, layer: QuantizedLayer) -> LayerSpec:
        dtype = str(layer.weight.dtype).removeprefix("torch.")
        if dtype not in DTYPES:
            raise ValueError(f"it is {dtype}; it must be one of {', '.join(DTYPES)}")
        *batch, rows, cols = layer.weight.shape
        held = stored.own_buffers(layer)
        return cls(
            in_features=cols,
            out_features=rows,
            bias=layer._parameters.get("bias") is not None,
            dtype=dtype,
            weight=layer.weight_format,
            input=layer.input_format,
            smooth="smooth" in held,
            static="input_scale" in held,
            simulate=layer.simulate,
            rotate=layer.rotate,
            permute="permutation" in held,
            experts=batch[0] if batch else None,
            table=isinstance(layer, Embedding),
        )

    @classmethod
    def parse(cls, record: Any) -> LayerSpec:
        dtype = _field(record, "dtype", str)
        if dtype not in DTYPES:
            raise ValueError(f"'dtype' is {reprlib.repr(dtype)}, not one of {', '.join(DTYPES)}")
        return cls(
            dtype=dtype,
            **{name: _added_field(record, name, int) for name in ("rotate", "experts")},
            **{name: _added_field(record, name, bool) for name in ("permute", "table")},
            weight=_format(_field(record, "weight", dict)),
            input=None if record.get("input", {}) is None else _format(_field(record, "input", dict)),
            **{name: _field(record, name, int) for name in ("in_features", "out_features")},
            **{name: _field(record, name, bool) for name in ("bias", "smooth", "static", "simulate")},
        )

    @property
    def version(self) -> int:
        if self.permute or self.table or self.experts is not None:
            return 3
        return 1 if self.rotate is None and all(map(_is_in_version_1, (self.weight, self.input))) else 2

    @property
    def shape(self) -> tuple[int, ...]:
        """The weight's."""
        return (*(() if self.experts is None else (self.experts,)), self.out_features, self.in_features)

    def to_record(self) -> dict[str, Any]:
        return asdict(self, dict_factory=_record)

    def meta_layer(self) -> QuantizedLayer:
        """A layer whose tensors have the right shapes and dtypes, and no memory."""
        options = {**vars(self), "dtype": DTYPES[self.dtype], "device": "meta"}
        experts, table = options.pop("experts"), options.pop("table")
        if table:
            needed = {name: options[name] for name in ("weight", "dtype", "device")}
            return Embedding(self.out_features, self.in_features, **needed)
        if experts is None:
            return Linear(**options)
        del options["simulate"]
        return GroupedLinear(experts, **options)


@dataclass(frozen=True)
class Contents:
    """What the tensors in the weights file mean.

    Attributes:
        aliases: for each name that has no tensor of its own in the file, the name whose tensor it shares.
        optional: buffers that a model normally rebuilds, such as rotary frequencies.
        training: whether the model was in training mode.
    """

    layers: dict[str, LayerSpec]
    aliases: dict[str, str]
    optional: list[str]
    training: bool

    @classmethod
    def parse(cls, record: Any) -> Contents:
        layers = {}
        for name, layer in _field(record, "layers", dict).items():
            try:
                layers[name] = LayerSpec.parse(layer)
            except ValueError as error:
                raise ValueError(f"in layer {reprlib.repr(name)}, {error}") from None
        aliases, optional = _field(record, "aliases", dict), _field(record, "optional", list)
        if not all(isinstance(name, str) for name in (*aliases.values(), *optional)):
            raise ValueError("'aliases' and 'optional' must hold names")
        return cls(layers, aliases, optional, _field(record, "training", bool))

    @property
    def version(self) -> int:
        return max((layer.version for layer in self.layers.values()), default=1)

    def to_record(self) -> dict[str, Any]:
        return asdict(self, dict_factory=_record)

    def to_json(self) -> str:
        return json.dumps(self.to_record(), separators=(",", ":"))

    def matches(self, text: str) -> bool:
        try:
            return self == Contents.parse(json.loads(text))
        except (ValueError, RecursionError):
            return False


@dataclass(frozen=True)
class Weights:
    """Which file holds the tensors, and how to tell that it is whole."""

    file: str
    bytes: int
    sha256: str


def write(path: Path, weights: Weights, contents: Contents, notes: dict[str, Any] | None = None) -> None:
    record = {"format": "qkernels", "version": contents.version, "weights": asdict(weights)}
    data = (json.dumps(record | contents.to_record() | (notes or {}), indent=1) + "\n").encode()
    if len(data) > MAX_BYTES:
        raise ValueError(f"the description of {len(contents.layers)} layers exceeds {MAX_BYTES} bytes")
    path.write_bytes(data)


def read(path: Path) -> tuple[Weights, Contents]:
    if not path.is_file():
        raise FileNotFoundError(f"{path.parent} is not a qkernels checkpoint: it has no {path.name}")
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"{path} has {path.stat().st_size} bytes; a description has at most {MAX_BYTES}")
    try:
        record = json.loads(path.read_bytes())
        if _field(record, "format", str) != "qkernels":
            raise ValueError("'format' is not 'qkernels'")
        version = _field(record, "version", int)
        if version < 1:
            raise ValueError(f"'version' is {version}")
        if version <= VERSION:
            entry = _field(record, "weights", dict)
            weights = Weights(
                _field(entry, "file", str), _field(entry, "bytes", int), _field(entry, "sha256", str)
            )
            if not WEIGHTS_FILE.fullmatch(weights.file):  # So it cannot lead out of the folder.
                raise ValueError(f"{reprlib.repr(weights.file)} is not the name of a weights file")
            contents = Contents.parse(record)
            if version < contents.version:
                raise ValueError(f"'version' is {version}, but its layers need {contents.version}")
            return weights, contents
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is damaged: {error}") from None
    raise ValueError(
        f"{path} is version {version}, and this qkernels reads up to {VERSION}; upgrade qkernels"
    )
