"""Reports in a real browser, at the widths of a desktop and of a phone."""

import html
import json
import os
import re
import shutil
import subprocess

import numpy as np
import pytest
from scipy import stats

import marglik as ml

CHROMIUM = shutil.which("chromium") or shutil.which("google-chrome")
pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="Chromium is not installed")

# A report allows no scripts, so an enclosing page measures it.
MEASUREMENT_SCRIPT = """<script>onload = () => {
  document.title = JSON.stringify([...document.querySelectorAll("iframe")].map(frame => {
    const page = frame.contentDocument;
    const boxes = [page.documentElement, ...page.querySelectorAll("div")];
    return {
      overflow: Math.max(...boxes.map(box => box.scrollWidth - box.clientWidth)),
      images: [...page.images].map(image => image.naturalWidth > 0),
      markup: page.querySelectorAll("marquee").length,
    };
  }));
};</script>"""


def test_reports_fit_the_viewport_and_load_their_images(tmp_path):
    x, y = np.random.default_rng(0).gamma(2, size=(2, 40))
    name = "<marquee>a_very_long_name_of_a_column_with_no_spaces_in_it_at_all</marquee>"
    model = ml.regression(f"y ~ x * `{name}`", {"y": y, "x": x, name: np.arange(40) % 3})
    unit = ml.Model(lambda mu: -(mu**2), {"mu": stats.norm()}, vectorized=True)
    results = [
        ml.compare(model.subsets()),
        ml.ttest(x, y),
        ml.evidence(unit, method="importance", rng=0),
        ml.fit(x, "gamma"),
    ]
    frames = []
    for result in results:
        result.report(tmp_path / "report.html")
        source = html.escape((tmp_path / "report.html").read_text(encoding="utf-8"))
        frames += [f'<iframe width="{width}" srcdoc="{source}"></iframe>' for width in (1280, 360)]
    outer = tmp_path / "outer.html"
    outer.write_text(
        f'<meta charset="utf-8">{MEASUREMENT_SCRIPT}{"".join(frames)}', encoding="utf-8"
    )

    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking "
    flags += "disable-component-update disable-sync hide-scrollbars dump-dom"
    flags += " no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = [CHROMIUM, *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={tmp_path}/p"]
    process = subprocess.run(
        [*command, outer.as_uri()], capture_output=True, timeout=120, check=True
    )
    measurements = json.loads(re.search(rb"<title>(\[.*?\])</title>", process.stdout)[1])
    assert len(measurements) == len(frames)
    for page in measurements:
        assert page["overflow"] <= 0 and page["markup"] == 0
        assert page["images"] and all(page["images"])
