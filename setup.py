"""Builds the Cython extensions.

FLOODMARK_BUILD picks the flavour: ``release`` (the default), ``checked`` (bounds checks and
assertions on) or ``sanitized`` (``checked`` under AddressSanitizer and UBSan).
"""

import os
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup

FLAVOUR = os.environ.get("FLOODMARK_BUILD", "release")
SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=undefined"]
COMPILE_FLAGS = {
    "release": ["-O3", "-g0"],
    "checked": ["-O1", "-g0"],
    "sanitized": ["-O1", "-g", "-fno-omit-frame-pointer", *SANITIZERS],
}[FLAVOUR]
CHECKED = FLAVOUR != "release"

extensions = [
    Extension(
        ".".join(source.with_suffix("").parts),
        [str(source)],
        include_dirs=["engine/_kernels"],
        depends=[str(header) for header in Path("engine").rglob("*.h")],
        define_macros=[("FLOODMARK_CHECKED", str(int(CHECKED)))],
        # Kernels view one block of memory as several types. Fused multiply-add would make
        # estimated watermarks differ between processors. Warnings about generated C tell a user nothing.
        extra_compile_args=[*COMPILE_FLAGS, "-w", "-fno-strict-aliasing", "-fwrapv", "-ffp-contract=off"],
        extra_link_args=SANITIZERS if FLAVOUR == "sanitized" else [],
    )
    for source in sorted(Path("engine").rglob("*.pyx"))
]

setup(
    ext_modules=cythonize(
        extensions,
        build_dir=f"build/{FLAVOUR}",
        compiler_directives={
            "language_level": 3,
            "boundscheck": CHECKED,
            "initializedcheck": CHECKED,
            "wraparound": False,
            "cdivision": True,
            "auto_pickle": False,
        },
    ),
    options={"build": {"build_base": f"build/{FLAVOUR}"}, "build_ext": {"parallel": os.cpu_count()}},
)
