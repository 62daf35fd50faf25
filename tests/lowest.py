"""Prints constraints for pip that hold each dependency to the lowest version that pyproject.toml allows."""

import re
import tomllib
from pathlib import Path

if __name__ == "__main__":
    config = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())
    project = config["project"]
    lists = [project["dependencies"], *project["optional-dependencies"].values(), *config["dependency-groups"].values()]
    bounds = (
        re.match(r"([\w-]+)(?:\[.*])?>=([\d.]+)", each) for listed in lists for each in listed if isinstance(each, str)
    )
    print(*sorted({f"{bound[1]}=={bound[2]}" for bound in bounds if bound}), sep="\n")
