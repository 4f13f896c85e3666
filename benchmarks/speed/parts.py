"""Each part of the benchmark: a function from a device to its races."""

from . import casts, costs, fused, generation, products

PARTS = {
    "casts": casts.races,
    "products": products.races,
    "generation": generation.races,
    "fused": fused.races,
    "costs": costs.races,
}
