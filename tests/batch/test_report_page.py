"""The report's page in headless Chromium.

`SRZOO_TEST_CHROMIUM` names the browser. Without it, the test is skipped unless one is on `PATH`.
"""

import os
import shutil

import nibabel as nib
import pytest

import srzoo
from benchmarks.report_page import open_browser

pytestmark = pytest.mark.slow


@pytest.fixture
def page():
    name = os.environ.get("SRZOO_TEST_CHROMIUM")
    if not name and not shutil.which("chromium"):
        pytest.skip("chromium is not on PATH")
    with open_browser(name or "chromium") as browser:
        yield browser.new_page()


def test_page_sorts_table_and_switches_images_without_errors(page, phantom, tmp_path):
    phantom.write_scan(tmp_path / "in/sub-1_<b>T1w.nii", None, (1, 0, 1))
    phantom.write_scan(tmp_path / "in/sub-1_T2w.nii")
    image = phantom.make_scan(0)
    image.dataobj[4] *= 0.5
    nib.save(image, tmp_path / "in/sub-1_dark.nii")
    flags = {"voxel_size": 1, "joint": True, "error_map": True, "report": True}
    assert srzoo.upscale_path(tmp_path / "in", tmp_path / "out", **flags).failures == []
    errors, urls, page_url = [], [], (tmp_path / "out/report.html").as_uri()
    page.on("console", lambda message: errors.append(message.text))
    page.on("pageerror", errors.append)
    page.on("request", lambda request: urls.append(request.url))
    page.goto(page_url)

    names = page.locator("td.name").all_inner_texts
    assert names() == ["sub-1_dark.nii", "sub-1_<b>T1w.nii", "sub-1_T2w.nii"]
    for is_descending in (False, True):
        page.get_by_role("button", name="Self-check gain").click()
        *gains, missing_gain = page.locator("td:nth-child(3)").all_inner_texts()
        assert gains == sorted(gains, key=float, reverse=is_descending)
        assert (len(set(gains)), missing_gain) == (2, "")
        assert page.locator("article h3").all_text_contents() == names()

    figure = page.locator("article .planes figure").first
    figure.scroll_into_view_if_needed()
    figure.locator("img").first.wait_for(state="attached")
    screenshots = {figure.screenshot()}
    for label, expected_layers in (
        ("Spline", ["baseline"]),
        ("Error map", ["baseline", "error"]),
        ("1", ["baseline", "error", "edges-0"]),
    ):
        page.locator("#controls").get_by_label(label).check()
        images = figure.locator("img:visible")
        layers = images.evaluate_all("all => all.map(x => x.naturalWidth && x.dataset.layer)")
        assert set(layers) == set(expected_layers)
        screenshots.add(figure.screenshot())
    assert len(screenshots) == 4
    figure.click()
    assert figure.locator("[data-layer=result]").is_visible()
    assert errors == []
    assert [url for url in urls if not url.startswith("data:")] == [page_url]
