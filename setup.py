"""Builds the Cython extensions.

FLOODMARK_BUILD picks the flavour: ``release`` (the default), ``checked`` (bounds checks and
assertions on), ``sanitized`` (``checked`` under AddressSanitizer and UBSan) or ``none``, for an
editable install whose extensions are built in place apart from it.
"""

import os
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup

FLAVOUR = os.environ.get("FLOODMARK_BUILD", "release")
SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=undefined"]
COMPILE_FLAGS = {
    "release": ["-O3", "-g0"],
    "none": [],
    "checked": ["-O1", "-g0"],
    "sanitized": ["-O1", "-g", "-fno-omit-frame-pointer", *SANITIZERS],
}[FLAVOUR]
CHECKED = FLAVOUR != "release"

SHARED = "engine._kernels._cython"
"""Cython's support code for memory views, which is otherwise compiled into every extension."""
CORES = os.cpu_count() or 1


def extension(name: str, sources: list[str]) -> Extension:
    return Extension(
        name,
        sources,
        include_dirs=["engine/_kernels/base"],
        depends=[str(header) for header in Path("engine").rglob("*.h")],
        define_macros=[("FLOODMARK_CHECKED", str(int(CHECKED)))],
        # Kernels view one block of memory as several types. Fused multiply-add would make
        # estimated watermarks differ between processors. Warnings about generated C tell a user nothing.
        # A root that may set errno cannot be vectorized.
        extra_compile_args=[
            *COMPILE_FLAGS,
            "-w",
            "-fno-strict-aliasing",
            "-fwrapv",
            "-ffp-contract=off",
            "-fno-math-errno",
        ],
        extra_link_args=SANITIZERS if FLAVOUR == "sanitized" else [],
    )


def build() -> None:
    # The longest go first, so that no core is left waiting for one at the end.
    sources = sorted(Path("engine").rglob("*.pyx"), key=lambda source: -source.stat().st_size)
    extensions = [extension(".".join(source.with_suffix("").parts), [str(source)]) for source in sources]
    directives = {
        "language_level": 3,
        "boundscheck": CHECKED,
        "initializedcheck": CHECKED,
        "wraparound": False,
        "cdivision": True,
        "auto_pickle": False,
        "binding": False,
        "show_performance_hints": not CHECKED,
    }
    setup(
        ext_modules=cythonize(
            [extension(SHARED, []), *extensions],
            build_dir=f"build/{FLAVOUR}",
            compiler_directives=directives,
            nthreads=CORES,
            shared_utility_qualified_name=SHARED,
        ),
        options={"build": {"build_base": f"build/{FLAVOUR}"}, "build_ext": {"parallel": CORES}},
    )


# Where processes are spawned, as on macOS, each of Cython's workers imports this file again.
if __name__ == "__main__":
    setup() if FLAVOUR == "none" else build()
