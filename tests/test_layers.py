"""Python imports and C++ includes run one way. docs/architecture.md describes the layers."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]

pytestmark = pytest.mark.skipif(not (ROOT / "csrc").is_dir(), reason="needs the source tree")

# A part may import from the layers before its own.
PYTHON_LAYERS = [
    {"extension", "timing", "formats"},
    {"parts"},
    {"fakes", "indexing", "tensor_like"},
    {"ops", "read_only"},
    {"attention_gradient", "gradients", "layer_input", "no_gradient"},
    {"qtensor", "released"},
    {"functional", "reference"},
    {"cache", "nn", "torch_functions"},
    {"fusion"},
    {"model"},
    {"algorithms", "io"},
    {"hf"},
    {"compat", "hub", "_moved"},
    {"__init__"},
    {"testing"},
    {"cli"},
    {"__main__"},
]
CPP_LAYERS = [{"formats"}, {"problems"}, {"cpu", "cuda"}, {"ops"}, {"compat"}]


def python_imports():
    """Pairs of files, as paths within the package. Imports inside functions count too."""
    package = ROOT / "qkernels"

    def file_of(parts):
        path = ROOT.joinpath(*parts)
        return next((file for file in (path.with_suffix(".py"), path / "__init__.py") if file.exists()), None)

    for source in package.rglob("*.py"):
        for node in ast.walk(ast.parse(source.read_text())):
            targets = []
            if isinstance(node, ast.Import):
                targets = [file_of(alias.name.split(".")) for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                base = list(source.relative_to(ROOT).parts[: -node.level]) if node.level else []
                base += node.module.split(".") if node.module else []
                targets = [file_of([*base, alias.name]) or file_of(base) for alias in node.names]
            for target in targets:
                if target and target.is_relative_to(package):
                    yield source.relative_to(package), target.relative_to(package)


def cpp_includes(brackets='""'):
    for source in (ROOT / "csrc").rglob("*.*"):
        for name in re.findall(
            rf"^\s*#\s*include\s*{brackets[0]}(.+?){brackets[1]}", source.read_text(), re.M
        ):
            yield source.relative_to(ROOT / "csrc"), Path(name)


def part_of(path):
    return Path(path.parts[0]).stem


def upward(edges, layers):
    height = {part: index for index, layer in enumerate(layers) for part in layer}
    return sorted(
        f"{source} uses {target}"
        for source, target in set(edges)
        if part_of(source) != part_of(target) and height[part_of(target)] >= height[part_of(source)]
    )


LANGUAGES = pytest.mark.parametrize(
    ("edges", "layers"), [(python_imports, PYTHON_LAYERS), (cpp_includes, CPP_LAYERS)], ids=["python", "c++"]
)


@LANGUAGES
def test_layers_use_only_lower_ones(edges, layers):
    assert upward(edges(), layers) == []
    assert upward([(target, source) for source, target in edges()], layers), "the check itself is broken"


@LANGUAGES
def test_no_files_form_a_cycle(edges, layers):
    graph = graphlib.TopologicalSorter()
    for source, target in edges():
        graph.add(source, target)
    graph.prepare()  # Raises CycleError.


def test_only_the_operators_see_torch_or_python():
    hosts = ("torch", "ATen", "c10", "Python")
    assert {part_of(source) for source, name in cpp_includes("<>") if part_of(name) in hosts} == {"ops"}


def test_the_reference_shares_no_code_with_the_kernels():
    used = {part_of(target) for source, target in python_imports() if part_of(source) == "reference"}
    assert used == {"formats", "qtensor", "reference"}
