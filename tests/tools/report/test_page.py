"""The page in headless Chromium. A second page holds it in a frame, uses it as a person would, and reports."""

import html
import json
import re
import subprocess
from dataclasses import replace

import numpy as np
import pytest
from support.browser import headless_browser
from support.dense import WIDTH, dense_stack

import nnkiln
from nnkiln.runtime.profile import Operator
from nnkiln.tools.report.page import html_page

HOSTILE = "<script>document.title='hacked'</script><img src=x onerror=alert(1)>\"'&amp;"
DRIVER = """<!DOCTYPE html><pre></pre><script>
function look(page) {
  const all = (selector) => [...page.querySelectorAll(selector)];
  const value = (cell) => cell.dataset.value ?? cell.textContent;
  const column = (at) => all("tbody tr:not([hidden])").map((row) => value(row.cells[at]));
  const visible = (selector) => all(selector).filter((mark) => {
    const box = mark.getBoundingClientRect(), chart = mark.closest("section").getBoundingClientRect();
    return box.width * box.height > 0 && box.left >= chart.left && box.right <= chart.right && box.top >= chart.top;
  }).length;
  const seen = {
    title: page.title, heading: page.querySelector("h1").textContent, tensors: column(2), operators: column(1),
    tips: all("#arena title").map((tip) => tip.textContent), active: all("script, img, link, iframe, [src]").length,
    fetched: page.defaultView.performance.getEntriesByType("resource").length,
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    above_table: page.querySelector("#kernels").offsetTop,
    bars: visible(".bars i"), columns: visible("#layers rect"),
    dots: visible("#roofline circle"), boxes: visible("#arena rect"),
    dead_links: all("a").filter((link) => !page.querySelector(link.getAttribute("href"))).length,
  };
  all("th")[5].click();
  seen.first_click = column(5).map(Number);
  all("th")[5].click();
  seen.second_click = column(5).map(Number);
  const filter = page.querySelector("input");
  filter.value = "connected 7";
  filter.dispatchEvent(new Event("input"));
  seen.filtered = column(1);
  return seen;
}
onload = () => {
  const pages = [...document.querySelectorAll("iframe")].map((frame) => look(frame.contentDocument));
  document.querySelector("pre").textContent = JSON.stringify(pages);
};
</script>"""


def stretched(profile, times):
    """As if the model's layers came `times` times over."""
    *rows, outside = profile
    many = [
        replace(row, operators=(Operator(0, at * len(rows) + n, "FULLY_CONNECTED"),), share=row.share / times)
        for at in range(times)
        for n, row in enumerate(rows)
    ]
    allocations = tuple(
        a.moved(0, range(at * len(rows), times * len(rows))) for at in range(times) for a in profile._allocations
    )
    return replace(profile, rows=(*many, outside), seconds=times * profile.seconds, _allocations=allocations)


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("page")
    network = nnkiln.compile(dense_stack(10, names={4: HOSTILE, 5: "=1+1"}), threads=1)
    few = network.profile(np.ones((1, WIDTH), np.float32), runs=3)
    named = replace(few[0], operators=(Operator(0, 0, f"CUSTOM:{HOSTILE}"),))
    pages = {"few": replace(few, rows=(named, *few[1:])), "many": stretched(few, 100)}
    for name, profile in pages.items():
        (folder / f"{name}.html").write_text(html_page(profile, HOSTILE), "utf-8")
    frames = "".join(f'<iframe src="{name}.html" width="1200" height="800"></iframe>' for name in pages)
    (folder / "driver.html").write_text(DRIVER + frames)
    command = [*headless_browser(folder), "--allow-file-access-from-files", "--dump-dom"]
    shown = subprocess.run([*command, (folder / "driver.html").as_uri()], capture_output=True, text=True, timeout=200)
    return dict(
        zip(pages, json.loads(html.unescape(re.search("<pre>(.*?)</pre>", shown.stdout, re.S)[1])), strict=True)
    )


@pytest.mark.slow
def test_the_page_in_a_browser(seen):
    few, many = seen["few"], seen["many"]
    assert (few["title"], few["heading"]) == (f"{HOSTILE}: nnkiln profile", HOSTILE)
    assert few["tensors"][4:6] == [HOSTILE, "=1+1"] and few["operators"][0] == f"CUSTOM:{HOSTILE} 0"
    assert any(tip.startswith(HOSTILE) for tip in few["tips"])
    assert [few[part] for part in ("bars", "columns", "dots", "boxes")] == [11, 0, 10, 9]
    assert [many[part] for part in ("bars", "columns", "dots", "boxes")] == [1, 1000, 1000, 900]  # all are alike
    for page in few, many:
        assert [page[key] for key in ("active", "fetched", "overflow", "dead_links")] == [1, 0, 0, 0]
        assert page["above_table"] < 2200  # two screens or so, however long the model
        assert page["first_click"] == sorted(page["first_click"], reverse=True) == page["second_click"][::-1]
        assert len(page["first_click"]) == len(page["tensors"])
    assert few["filtered"] == ["FULLY_CONNECTED 7"]
