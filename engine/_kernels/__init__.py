"""The loops, which run without the GIL and know nothing of files or jobs. Each `.pxd` explains its design."""
