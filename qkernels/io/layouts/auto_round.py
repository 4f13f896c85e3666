"""auto-round, whose ``packing_format`` names one of the other layouts."""

from __future__ import annotations

from qkernels.io.layouts.awq import AWQ
from qkernels.io.layouts.gptq import GPTQ
from qkernels.io.layouts.layout import Config, Layout, refuse_if_set, setting, unmet

_PACKINGS = {
    "auto_round": (GPTQ, "gptq_v2"),
    "auto_round:gptqmodel": (GPTQ, "gptq_v2"),
    "auto_round:auto_gptq": (GPTQ, "gptq"),
    "auto_round:auto_awq": (AWQ, "gemm"),
}
_ROTATIONS = ("rotation_config", "hadamard_config", "spinquant_config")


def auto_round(config: Config) -> Layout:
    kind, format = _PACKINGS[setting(config, "packing_format", _PACKINGS)]
    refuse_if_set(config, dict.fromkeys(_ROTATIONS, "auto-round's rotations are not read"))
    layout = kind({**config, "format": format})
    layout.unmet = unmet(config, "static_kv_dtype", "static_attention_dtype")
    for entry in (config, *(config.get("extra_config") or {}).values()):
        if (entry.get("bits") or 0) < 16:
            setting(entry, "data_type", ("int", "int_sym", "int_asym"), "int")
        if (entry.get("act_bits") or 16) < 16:
            layout.unmet += unmet(entry, "act_bits")
    return layout
