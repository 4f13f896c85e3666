"""The `qkernels` command. Each subcommand is a module here, with `add_arguments(parser)` and `run(args)`."""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence

COMMANDS = {
    "info": "say which binary is loaded, which kernels will run, and why",
    "check": "test every kernel on this machine's devices against the reference",
    "quantize": "quantize a Hugging Face model and save it",
    "compare": "tabulate a language model's or an encoder's accuracy, size and speed over formats",
}

# What bad arguments, files or installs raise. Anything else is a bug, and keeps its traceback.
_USER_ERRORS = (ValueError, TypeError, OSError, ImportError)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="qkernels", description="Quantization kernels for PyTorch.")
    parser.add_argument("--traceback", action="store_true", help="show the traceback of any error")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        module = importlib.import_module(f"{__name__}.{name}")
        command = commands.add_parser(name, help=summary, description=summary)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        status = args.run(args)
        sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # As in `qkernels info | head -1`. Python would flush, and fail, again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except _USER_ERRORS as error:
        if args.traceback:
            raise
        # A failed load lists several causes, with the compiler's output.
        message = str(error) if isinstance(error, ImportError) else " ".join(str(error).split())
        print(f"qkernels {args.command}: error: {message}", file=sys.stderr)
        return 1
