import os
import re
import shutil
import subprocess
from html.parser import HTMLParser

import pandas as pd
import pytest

import nnode

BROWSER = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
FLAGS = """--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking
    --disable-component-update --disable-sync --allow-file-access-from-files"""
NAME = "=1+1</pre><script>document.title='taken'</script>$x^$"


@pytest.fixture
def run(toy):
    frame = pd.read_csv("curve.csv").rename(columns={"y": NAME})
    return nnode.train(toy, {"data.file": frame, "data.target": NAME}, allow_code=True)


def test_the_page_is_offline_and_names_stay_text(run):
    page = (run.path / "report.html").read_text()
    assert (
        page.index('id="verdict"') < page.index("baseline: mean") < page.index("<img") < page.index("<pre>")
    )
    assert "<script" not in page
    assert all(source.startswith("data:") for source in re.findall(r'(?:src|href)="([^"]*)', page))
    assert (run.path / "predictions.csv").read_text().startswith("'=1+1")


def test_a_notebook_shows_the_report_in_a_frame_where_no_script_runs(run):
    report, tags, parser = run.path / "report.html", [], HTMLParser()
    report.write_text(report.read_text("utf-8") + '"></iframe><script>edited</script>', "utf-8")
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.feed(nnode.load(run.path, allow_code=True)._repr_html_())
    ((tag, attributes),) = tags
    assert (tag, attributes["sandbox"], attributes["srcdoc"]) == ("iframe", None, report.read_text("utf-8"))
    report.unlink()
    assert run._repr_html_() is None


@pytest.mark.skipif(BROWSER is None, reason="needs Chromium or Chrome")
def test_a_browser_shows_the_verdict_and_every_figure(run, tmp_path):
    probe = tmp_path / "probe.html"
    probe.write_text(f"""<iframe src="{(run.path / "report.html").as_uri()}" onload="
        const page = this.contentDocument;
        const verdict = page.querySelector('#verdict').innerText;
        const widths = [...page.images].map(image => image.naturalWidth);
        document.body.textContent = [page.title, page.scripts.length, verdict.length, ...widths].join('|');
    "></iframe>""")
    flags = FLAGS.split() + ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    line = [BROWSER, *flags, f"--user-data-dir={tmp_path / 'profile'}", "--dump-dom", probe.as_uri()]
    shown = subprocess.run(line, capture_output=True, text=True, timeout=120).stdout
    assert f"nnode: tests.toy:Curve|0|{len(run.about['verdict'])}|640|640<" in shown
