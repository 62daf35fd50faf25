"""The Cython loops, which run without the GIL and do not depend on files or jobs. Each `.pxd` explains a design."""
