"""What an installation of vLLM needs of the machine. It is read from files, since importing vLLM
takes many seconds."""

import os
import re
import shutil
import sys
from contextlib import suppress
from pathlib import Path

from rig.core.errors import BadInput, missing_extra
from rig.core.process import run_command

CUDA_HOME = "/usr/local/cuda"
USUAL_CUDA = 13  # of the release that scripts/install-vllm installs


def find_program(name: str) -> str:
    beside_rig = str(Path(sys.executable).parent)
    if found := shutil.which(name, path=beside_rig) or shutil.which(name):
        return found
    raise BadInput(
        f"there is no program '{name}'. Run scripts/install-vllm, or name one in another "
        f"environment with --set engine.program=PATH, or attach to a server with --url. "
        f"Otherwise {missing_extra('starting vLLM', 'vllm')}"
    )


class Installation:
    """One that is missing, or is not a Python environment, is taken for the usual one."""

    def __init__(self, program: str) -> None:
        self._prefix = None
        with suppress(BadInput):
            self._prefix = Path(find_program(program)).resolve().parents[1]

    def _find(self, path: str) -> Path | None:
        found = self._prefix.glob(f"lib*/python*/*-packages/{path}") if self._prefix else ()
        return next(iter(found), None)

    @property
    def cuda(self) -> int | None:
        """The major version of CUDA that it was built for, or None for a CPU build."""
        if (file := self._find("torch/version.py")) is None:
            return USUAL_CUDA
        built_for = re.search(r"^cuda\b.*= *['\"](\d+)", file.read_text(), re.MULTILINE)
        return int(built_for[1]) if built_for else None

    @property
    def python_headers(self) -> str:
        """The folder in which its Python has Python.h, if that was installed."""
        own = self._prefix and self._prefix / "bin/python"
        asked = "import sysconfig; print(sysconfig.get_path('include'))"
        python = str(own) if own and own.is_file() else sys.executable
        return run_command([python, "-I", "-c", asked], 60).output.strip()

    @property
    def has_flashinfer_kernels(self) -> bool:
        """Whether they were downloaded, or a compiler can build them."""
        homes = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), CUDA_HOME]
        compiler = shutil.which("nvcc") or any(Path(h, "bin/nvcc").exists() for h in homes if h)
        return bool(compiler or self._find("flashinfer_cubin"))
