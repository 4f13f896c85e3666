"""GPTQ: ``qweight`` is packed along the inputs, ``qzeros`` along the outputs, and ``g_idx`` gives groups."""

from __future__ import annotations

import torch
from torch import Tensor

from qkernels.formats import WHOLE_AXIS, Format
from qkernels.io.layouts.layout import (
    SCALE_NAMES,
    Config,
    Layer,
    Layout,
    Shape,
    Source,
    group_size,
    in_group_order,
    refusal,
    refuse_if_set,
    setting,
)
from qkernels.io.layouts.words import from_words, word_count
from qkernels.qtensor import QTensor


class Grouped(Layout):
    """What GPTQ and AWQ share: groups of integers along a row, with ``[groups, out]`` scales and zeros."""

    marks = ("qweight", "qzeros", "scales", "g_idx")

    def __init__(self, config: Config, widths: tuple[int, ...]) -> None:
        setting(config, "pack_dtype", ("int32", "torch.int32"), "int32")
        refuse_if_set(
            config,
            {
                "is_marlin_format": "Marlin's layout is not read",
                "rotation": "it rotates the whole of a layer's input, which qkernels does not",
                "adapter": "the adapter would be left out",
            },
        )
        # Each tool matches its overrides to layers in its own way, so the shapes choose among their values.
        overrides = [*(config.get("dynamic") or {}).values(), *(config.get("extra_config") or {}).values()]
        entries = [config, *(entry for entry in overrides if entry and (entry.get("bits") or 0) < 16)]
        self.widths = [setting(entry, "bits", widths, config.get("bits")) for entry in entries]
        size = config.get("group_size", 128)
        self.sizes = [group_size("group_size", entry.get("group_size", size)) for entry in entries]

    def scales(self, source: Source, shape: Shape) -> tuple[Tensor, int]:
        """The scales as ``[out, groups]``, and the size of a group."""
        rows, cols = shape
        counts = {size: 1 if size == WHOLE_AXIS else -(-cols // size) for size in self.sizes}
        found = source.header("scales").shape[:1]
        size = next((size for size, count in counts.items() if (count,) == found), self.sizes[0])
        return source.get("scales", (counts[size], rows)).T.contiguous(), size

    def weight(self, codes: Tensor, scale: Tensor, zeros: Tensor, bits: int, size: int) -> QTensor:
        """Symmetric files store zero points too. Leaving them out changes no value, and saves their time."""
        needed = bool(zeros.any())
        format = Format(f"int{bits}", (1, size), SCALE_NAMES[scale.dtype], zero_point=needed)
        return QTensor.from_codes(codes, scale, format, zero_point=zeros.contiguous() if needed else None)


class GPTQ(Grouped):
    def __init__(self, config: Config) -> None:
        keys = [key for key in ("checkpoint_format", "format") if config.get(key)]
        versions = {setting(config, key, ("gptq", "gptq_v2")) for key in keys}
        if len(versions) > 1:
            raise refusal("format", config["format"], f"checkpoint_format is {config['checkpoint_format']}")
        self.stores_zero_minus_one = versions != {"gptq_v2"}
        self.needs_g_idx = bool(config.get("desc_act")) and not config.get("dynamic")
        super().__init__(config, (2, 3, 4, 8))

    def _zeros(self, source: Source, groups: int, rows: int, bits: int) -> Tensor:
        words = source.get("qzeros", (groups, word_count(rows, bits)), torch.int32)
        if not self.stores_zero_minus_one:
            return from_words(words, bits, rows)
        if bits == 3:
            return (from_words(words, bits, rows) + 5) % 8 - 4
        # The ones were taken from the whole word, so a zero point of 0 borrowed from its neighbour.
        return from_words(words + (2**32 - 1) // (2**bits - 1), bits, rows)

    def read(self, source: Source, shape: Shape) -> Layer:
        rows, cols = shape
        found = source.header("qweight").shape[:1]
        bits = next((bits for bits in self.widths if (word_count(cols, bits),) == found), self.widths[0])
        words = source.get("qweight", (word_count(cols, bits), rows), torch.int32)
        scale, size = self.scales(source, shape)
        zeros = self._zeros(source, scale.shape[1], rows, bits).T
        order = None
        if "g_idx" in source or (self.needs_g_idx and scale.shape[1] > 1):
            groups = source.get("g_idx", (cols,), torch.int32, torch.int64)
            order = in_group_order(source, "g_idx", groups, size)
        codes = from_words(words.T, bits, cols)
        codes = codes if order is None else codes.index_select(1, order)
        return Layer(self.weight(codes, scale, zeros, bits, size), permutation=order)
