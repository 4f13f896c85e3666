"""What ``quantize_model`` did, as a table and as a picture."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from qkernels.formats import FORMATS, Format


def format_name(format: Format | None) -> str:
    """A format's name, or its key if it has none."""
    if format is None:
        return "float"
    return str(format) if format in FORMATS.values() else format.key


def table(rows: Sequence[Sequence[str]], align: str) -> str:
    """Rows of cells as lines. ``align`` holds ``<`` or ``>`` for each column."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join(
            f"{cell:{side}{width}}" for cell, side, width in zip(row, align, widths, strict=True)
        ).rstrip()
        for row in rows
    )


def new_figure(width: float, height: float) -> Any:
    """A matplotlib figure that needs no display, and touches none of pyplot's state."""
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ImportError("plots need matplotlib: pip install matplotlib") from error
    return Figure(figsize=(width, height), dpi=120, layout="constrained")


@dataclass(frozen=True)
class LayerReport:
    """One quantized layer.

    Attributes:
        alpha: SmoothQuant's alpha, or None if the layer is not smoothed.
        clip: a static scale's range, as a multiple of the largest calibrated input; None if dynamic.
        error: the root mean square of each output row's relative error, without the bias. It is measured on
            the calibration sample, or on Gaussian noise if the layer saw no data.
        bytes: what the layer holds now, scales and bias included.
        float_bytes: what it held before.
        untied_from: the module that shared this layer's weight, and no longer does.
        input_amax: each input channel's largest magnitude in calibration; None if the layer saw no data.
        smoothed_amax: the same after smoothing.
        shares: the earlier layer whose codes this one shares. Only that one counts their bytes.
        rounding: the one that was used, which ``note`` explains if it is not the one that was asked for.
        rotate: the size of the layer's rotation, or None.
        note: what the layer fell back to for want of data, and why.
        weights: how many it has.
        bits: what each takes when stored, with its share of the scales and zero points.
    """

    name: str
    weight: Format
    input: Format | None
    alpha: float | None
    clip: float | None
    error: float
    bytes: int
    float_bytes: int
    untied_from: str | None
    input_amax: Tensor | None = field(repr=False, compare=False)
    smoothed_amax: Tensor | None = field(repr=False, compare=False)
    shares: str | None = None
    rounding: str = "nearest"
    rotate: int | None = None
    note: str | None = None
    weights: int = 0
    bits: float = 0.0


def _outlier_ratio(amax: Tensor) -> float:
    alive = amax[amax > 0]
    return float(alive.max() / alive.median()) if len(alive) else 1.0


@dataclass(frozen=True, repr=False)
class Report:
    """The quantized ``layers`` in the model's order, and the reason for each module that was ``skipped``.

    Attributes:
        model_bytes: the whole model's parameters and buffers now, with shared ones counted once.
        model_float_bytes: the same before. Both are None in a report pickled by version 0.1.
    """

    layers: tuple[LayerReport, ...]
    skipped: dict[str, str]
    model_bytes: int | None = None
    model_float_bytes: int | None = None

    @property
    def bytes(self) -> int:
        """What the quantized layers hold."""
        return sum(layer.bytes for layer in self.layers)

    @property
    def float_bytes(self) -> int:
        """What they held before."""
        return sum(layer.float_bytes for layer in self.layers)

    @property
    def bits(self) -> float:
        """The mean of the bits stored for a quantized weight, scales and zero points included."""
        own = [layer for layer in self.layers if layer.shares is None]
        count = sum(layer.weights for layer in own)
        return sum(round(layer.bits * layer.weights) for layer in own) / count if count else 0.0

    def summary(self) -> str:
        counts = f"Layers quantized: {len(self.layers)}; skipped: {len(self.skipped)}."
        if not self.layers:
            return counts
        before, after = self.model_float_bytes or self.float_bytes, self.model_bytes or self.bytes
        sizes = f"{before / 1e6:.4g} MB became {after / 1e6:.4g} MB"
        is_mixed = len({layer.weight for layer in self.layers}) > 1 and self.bits
        bits = f" A quantized weight takes {self.bits:.3g} bits on average." if is_mixed else ""
        return f"{counts}{bits} {sizes} ({before / after:.2f} times smaller)."

    def __repr__(self) -> str:
        rows = [("layer", "weight", "input", "rounding", "rotate", "alpha", "clip", "error", "bytes")]
        rows += [
            (
                layer.name,
                format_name(layer.weight),
                format_name(layer.input),
                layer.rounding,
                str(layer.rotate or "-"),
                "-" if layer.alpha is None else f"{layer.alpha:.2f}",
                "-" if layer.clip is None else f"{layer.clip:.2f}",
                f"{layer.error:.2%}" + ("*" if layer.input_amax is None else ""),
                f"{layer.bytes:,}",
            )
            for layer in self.layers
        ]
        if all(layer.rounding == "nearest" and layer.rotate is None for layer in self.layers):
            rows = [row[:3] + row[5:] for row in rows]  # type: ignore[misc]
        lines = [table(rows, "<<<<>>>>>" if "rotate" in rows[0] else "<<<>>>>")] if self.layers else []
        if any(layer.input_amax is None for layer in self.layers):
            lines.append(
                "* Measured on Gaussian noise, or on a table's rows: the layer saw no calibration data."
            )
        lines += [f"note {layer.name}: {layer.note}" for layer in self.layers if layer.note]
        lines += [
            f"untied {layer.name}: it no longer shares the weight of {layer.untied_from}"
            for layer in self.layers
            if layer.untied_from is not None
        ]
        lines += [
            f"tied {layer.name}: it shares the codes of {layer.shares}"
            for layer in self.layers
            if layer.shares
        ]
        lines += [
            f"skipped {name or '(the model itself)'}: {reason}" for name, reason in self.skipped.items()
        ]
        return "\n".join([*lines, self.summary()])

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draws each layer's error and, if it was calibrated, its input's outliers. Needs matplotlib."""
        if not self.layers:
            raise ValueError("Report.plot: no layer was quantized, so there is nothing to draw")
        seen = [
            (index, _outlier_ratio(layer.input_amax), _outlier_ratio(layer.smoothed_amax))
            for index, layer in enumerate(self.layers)
            if layer.input_amax is not None and layer.smoothed_amax is not None
        ]
        figure = new_figure(10, 7 if seen else 3.5)
        axes = figure.subplot_mosaic([["error", "error"], ["outliers", "worst"]] if seen else [["error"]])
        self._plot_errors(axes["error"])
        if seen:
            indices, before, after = zip(*seen, strict=True)
            outliers = axes["outliers"]
            outliers.plot(indices, before, ".", color="tab:red", label="before smoothing")
            outliers.plot(indices, after, ".", color="tab:blue", label="after")
            outliers.set(
                title="Input outliers", xlabel="layer", ylabel="largest / median channel", yscale="log"
            )
            outliers.legend()

            worst = self.layers[max(seen, key=lambda entry: entry[1])[0]]
            for amax, color in ((worst.input_amax, "tab:red"), (worst.smoothed_amax, "tab:blue")):
                if amax is not None:
                    axes["worst"].plot(amax.tolist(), color=color, linewidth=0.6, alpha=0.8)
            axes["worst"].set(xlabel="input channel", ylabel="largest magnitude")
            axes["worst"].set_yscale("log" if max(before) > 1 else "linear")
            axes["worst"].set_title(f"Worst: {worst.name}", parse_math=False)
        figure.savefig(path)

    def _plot_errors(self, axes: Any) -> None:
        # Layers of one kind share a colour: their name, without the block's number and what precedes it.
        kinds: dict[str, list[int]] = {}
        for index, layer in enumerate(self.layers):
            parts = layer.name.split(".")
            start = max((i + 1 for i, part in enumerate(parts) if part.isdigit()), default=len(parts))
            kinds.setdefault(".".join(parts[start:]) or "other", []).append(index)
        bars = [
            axes.bar(indices, [100 * self.layers[i].error for i in indices]) for indices in kinds.values()
        ]
        if 1 < len(kinds) <= 10:
            legend = axes.legend(bars, list(kinds), loc="upper left", bbox_to_anchor=(1, 1), fontsize="small")
            for text in legend.get_texts():
                text.set_parse_math(False)
        first = self.layers[0]
        title = f"Output error: {format_name(first.weight)} weights, {format_name(first.input)} inputs"
        axes.set(title=title, xlabel="layer", ylabel="relative error, %")
        axes.xaxis.get_major_locator().set_params(integer=True)
