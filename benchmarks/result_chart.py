"""Draws the manual's example of `Result.plot`: `python -m benchmarks.result_chart`."""

import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import matplotlib

from engine import Job
from engine._display.charts import svg

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "floodmark"})
    job = Job(time="ts", key="partition", window="tumbling(1m)", watermark="bounded(5s)", where="partition < 3")
    with tempfile.TemporaryDirectory() as folder:
        log = f"{folder}/events.parquet"
        subprocess.run([sys.executable, "-m", "engine", "sample", log, "--scenario", "drift"], check=True)
        axes = job.run(log).plot()
    (Path(__file__).parents[1] / "docs/images/plot.svg").write_text(svg(axes))
