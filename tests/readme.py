"""Runs the README's examples on the installed package: `python tests/readme.py`, from any folder."""

import re
from pathlib import Path

if __name__ == "__main__":
    import engine
    import floodmark

    root = Path(__file__).resolve().parents[1]
    assert Path(engine.__file__).resolve().parent != root / "engine", "this is the checkout, not an installed package"
    assert floodmark.Job is engine.Job
    examples = re.findall(r"^```python\n(.*?)^```$", (root / "README.md").read_text("utf-8"), re.MULTILINE | re.DOTALL)
    exec("\n".join(examples), {})
    print(f"{len(examples)} examples ran")
