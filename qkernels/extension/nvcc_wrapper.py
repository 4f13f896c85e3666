"""Run the nvcc command in the arguments, compiling a file named like `gemm_sm90a.cu` for that target alone.

torch gives every file of an extension the same flags, but instructions such as wgmma exist on one
architecture only. Such a file may also set options of its own, in a line like `// nvcc: -fmad=true`. torch
calls this script in nvcc's place, through PYTORCH_NVCC.
"""

import os
import re
import sys


def retarget(command: list[str]) -> list[str]:
    target = re.search(r"^.*_sm(\d+[af])\.cu$", "\n".join(command), re.MULTILINE)
    if not target:
        return command
    with open(target[0], errors="replace") as source:
        own = re.findall(r"^// nvcc: (-[\w-]+=\S+)$", source.read(), re.MULTILINE)
    own.append(f"-gencode=arch=compute_{target[1]},code=sm_{target[1]}")
    replaced = tuple(option.partition("=")[0] + "=" for option in own)
    return [*(argument for argument in command if not argument.startswith(replaced)), *own]


if __name__ == "__main__":
    os.execvp(sys.argv[1], retarget(sys.argv[1:]))
