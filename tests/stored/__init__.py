from pathlib import Path

VERSIONS = sorted(Path(__file__).parent.glob("v*"))
"""A folder for each format version, with what a release of that version wrote."""
