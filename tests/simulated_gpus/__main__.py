"""Runs a command on eight simulated GPUs."""

import argparse
import importlib.metadata
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

SOURCES = Path(__file__).parent / "stand_ins"
# What mxnet-cu112 links to, but for NVRTC, which is real.
LIBRARIES = [
    "libcublas.so.11",
    "libcuda.so.1",
    "libcudart.so.11.0",
    "libcudnn.so.8",
    "libcufft.so.10",
    "libcurand.so.10",
    "libcusolver.so.11",
    "libnccl.so.2",
    "libnvToolsExt.so.1",
]


def functions_that_mxnet_imports():
    try:
        mxnet = importlib.metadata.distribution("mxnet-cu112").locate_file("mxnet/libmxnet.so")
    except importlib.metadata.PackageNotFoundError:
        sys.exit("this environment has no mxnet-cu112: see tests/simulated_gpus/README.md")
    symbols = subprocess.check_output(["nm", "--dynamic", "--undefined-only", mxnet], text=True)
    return re.findall(r" U ((?:__cuda|cu|nccl|nvtx)\w+)", symbols)


def build_libraries(folder):
    """One library under every name. A function that stand_ins/ lacks just reports success."""
    defaults, versions, library = folder / "defaults.c", folder / "versions", folder / "all.so"
    defaults.write_text(
        "".join(
            f"__attribute__((weak)) int {name}(void) {{ return 0; }}\n"
            for name in functions_that_mxnet_imports()
        )
    )
    versions.write_text("".join(f"{name} {{}};\n" for name in LIBRARIES))
    flags = ["-shared", "-fPIC", "-Wall", f"-Wl,--version-script={versions}"]
    sources = [defaults, *SOURCES.glob("*.c")]
    subprocess.run(["cc", *flags, *sources, "-ldl", "-o", library], check=True)
    for name in LIBRARIES:
        (folder / name).symlink_to(library)


def main():
    parser = argparse.ArgumentParser("python -m tests.simulated_gpus", description=__doc__)
    parser.add_argument("--sm", choices=["70", "80"], default="80", help="V100s or A100s")
    parser.add_argument("--log", type=Path, help="keep the log of calls in this file")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    args = parser.parse_args()
    if not args.command:
        parser.error("give a command, such as: pytest tests/simulated_gpus")
    with tempfile.TemporaryDirectory() as folder:
        build_libraries(Path(folder))
        environment = os.environ | {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "LD_LIBRARY_PATH": folder,
            # They come before the real libraries, which the `cu112` extra loads by their paths.
            "LD_PRELOAD": str(Path(folder, "all.so")),
            "SIMULATED_GPUS_SM": args.sm,
            "SIMULATED_GPUS_LOG": str((args.log or Path(folder, "calls.jsonl")).resolve()),
            # A pool would hand out stale memory, which no kernel overwrites here.
            "MXNET_GPU_MEM_POOL_TYPE": "Unpooled",
            "MXNET_CUDNN_LIB_CHECKING": "0",
        }
        return subprocess.run(args.command, env=environment).returncode


if __name__ == "__main__":
    sys.exit(main())
