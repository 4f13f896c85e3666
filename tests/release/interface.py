"""Describes what programs can depend on, as JSON, and lists how a later description breaks an earlier one."""

import argparse
import importlib
import inspect
import pkgutil
import re
from pathlib import Path

import torch

import qkernels as qk
from qkernels import cli

# Programs that are run and not imported, and the cases behind `qkernels check`.
NOT_IMPORTED = re.compile(r"qkernels\.(__main__|extension\.(jit_worker|nvcc_wrapper)|cli\.check_cases|csrc)")
# The plumbing between the functions and the operators. Both of those ends are recorded.
PLUMBING = re.compile(r"qkernels\.(ops\.|gradients\.|qtensor\.wrap$)")
# Arguments of sysconf, and variables that the build sets for its own tools.
NOT_SETTINGS = re.compile(r"SC_|CCACHE_DISABLE|PYTORCH_NVCC|TORCH_NO_COMPILER_WRAPPER")
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


def plain(value):
    return re.sub(r" at 0x[0-9a-f]+", "", repr(value))


def signature(function):
    """Each parameter as [name, kind, type, default]. Only operators have types."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):  # A constant, a property or a built-in.
        return None
    return [
        [p.name, p.kind.name, None, None if p.default is p.empty else plain(p.default)] for p in parameters
    ]


def public_names(module):
    def is_own(name, value):
        home = getattr(value, "__module__", None) if callable(value) else None
        return home == module.__name__ or name.isupper() or module.__name__ == "qkernels._C"

    own = (name for name, value in vars(module).items() if is_own(name, value) and not name.startswith("_"))
    return getattr(module, "__all__", None) or sorted(own)


def public_paths():
    """Each as "module:attribute.member", or "module:" for the module itself."""
    modules = ["qkernels", *(module.name for module in pkgutil.walk_packages(qk.__path__, "qkernels."))]
    for path in modules:
        if NOT_IMPORTED.match(path) or re.search(r"\._(?!C$)", path):
            continue
        yield f"{path}:"
        module = importlib.import_module(path)
        for name in public_names(module):
            if PLUMBING.match(f"{path}.{name}"):
                continue
            yield f"{path}:{name}"
            value = getattr(module, name)
            if inspect.isclass(value) and value.__module__ == path:
                yield from (f"{path}:{name}.{member}" for member in vars(value) if not member.startswith("_"))


def signatures(paths):
    found = {}
    for path in paths:
        try:
            found[path] = signature(pkgutil.resolve_name(path))
        except (ImportError, AttributeError):
            continue
    return found


def operators():
    def typed(argument):
        return f"{argument.real_type}{'!' if argument.is_write else ''}"

    def parameter(argument):
        default = plain(argument.default_value) if argument.has_default_value() else None
        kind = "KEYWORD_ONLY" if argument.kwarg_only else "POSITIONAL_OR_KEYWORD"
        return [argument.name, kind, typed(argument), default]

    return {
        f"{schema.name}.{schema.overload_name or 'default'} -> ({', '.join(map(typed, schema.returns))})": [
            *map(parameter, schema.arguments)
        ]
        for schema in sorted(torch._C._jit_get_all_schemas(), key=str)
        if schema.name.startswith("qkernels::")
    }


def commands():
    """Each command's flags as parameters. Their type is how many values they take."""

    def parameters(parser):
        for action in parser._actions:
            kind = "KEYWORD_ONLY" if action.option_strings else "POSITIONAL_ONLY"
            default = None if action.required else "" if action.dest == "formats" else plain(action.default)
            for name in action.option_strings or [action.dest]:
                yield [name, kind, str(action.nargs), default]
                yield from ([f"{name}={choice}", "KEYWORD_ONLY", None, ""] for choice in action.choices or ())

    parser = cli._parser()
    (subcommands,) = (action for action in parser._actions if isinstance(action, argparse._SubParsersAction))
    parsers = {"qkernels": parser, **subcommands.choices}
    return {name: list(parameters(parser)) for name, parser in parsers.items()}


def settings():
    """The environment variables that the sources read. Their own tests say what each one does."""
    package = Path(qk.__file__).parent
    sources = package / "csrc" if (package / "csrc").is_dir() else package.parent / "csrc"
    files = [*(package / "extension").glob("*.py"), *sources.rglob("*.cpp")]
    text = "".join(file.read_text() for file in files)
    names = set(re.findall(r'"(CXX|[A-Z]+_[A-Z_]+)"', text))
    return dict.fromkeys(sorted(name for name in names if not NOT_SETTINGS.match(name)))


def describe(paths):
    return {
        "python": signatures(paths),
        "operators": operators(),
        "commands": commands(),
        "settings": settings(),
    }


def parameter_breaks(old, new):
    """A call that suited `old` must mean the same to `new`."""
    now = {parameter[0]: parameter for parameter in new}
    positions = [[name for name, kind, *_ in side if kind in POSITIONAL] for side in (old, new)]
    if positions[0] != positions[1][: len(positions[0])]:
        yield f"its positional parameters were {positions[0]}, and are {positions[1]}"
    for name, kind, type, default in old:
        if name not in now:
            yield f"{name} is gone"
        elif now[name][1] not in (kind, "POSITIONAL_OR_KEYWORD") or now[name][2] != type:
            yield f"{name} was {[kind, type]}, and is {now[name][1:3]}"
        elif default not in (None, now[name][3]):
            yield f"{name}'s default was {default}, and is {now[name][3]}"
    for name, kind, _, default in new:
        if (
            default is None
            and not kind.startswith("VAR_")
            and name not in [parameter[0] for parameter in old]
        ):
            yield f"{name} is new, and has no default"


def breaks(old, new):
    """Of one section of two descriptions."""
    for name, parameters in old.items():
        if name not in new:
            yield f"{name} is gone"
        elif parameters is not None:
            yield from (f"{name}: {problem}" for problem in parameter_breaks(parameters, new[name] or []))
