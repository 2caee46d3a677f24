"""The report in a real browser, and the loop from it to a data set."""

import json
from dataclasses import replace

import pytest
import torch
from playwright.sync_api import expect, sync_playwright
from support import QUICK, config_file, results, run, table

from torchmpam import Atlas, read_volume, write_volume
from torchmpam.runs.records import CaseCard
from torchmpam.runs.report import write_report

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@pytest.fixture(scope="module")
def browser(program):
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program("chromium"), args=QUIET)


@pytest.fixture
def page(browser):
    page, problems = browser.new_page(viewport={"width": 1500, "height": 900}), []
    page.on("pageerror", problems.append)
    page.on("request", lambda request: request.url.startswith("http") and problems.append(request.url))
    yield page
    page.close()
    assert not problems


@pytest.fixture
def out(demo, tmp_path):
    (out := tmp_path / "pred").mkdir()
    for path in [
        *demo.glob("case*"),
        *(demo / name for name in (".torchmpam", "report", "report.html", "results.json")),
    ]:
        path.copy_into(out)
    return out


def press(page, keys):
    for key in keys:
        page.keyboard.press(key)


def saved(page, path):
    with page.expect_download() as download:
        page.click("#save")
    download.value.save_as(path)
    return path


def test_many_cases_are_sorted_and_filtered_and_text_stays_text(page, tmp_path):
    def card(n):
        own = {"status": "ok" if n % 5 else "doubtful", "confidence": n / 500, "truncated": False, "volume_ml": 500 - n}
        return CaseCard(
            f"case{n}" if n else "=</script><img src=x>", own | {"organs": {"a": own, "b": own | {"volume_ml": n}}}
        )

    write_report(tmp_path / "report.html", list(map(card, range(500))), {})
    page.goto((tmp_path / "report.html").as_uri())
    expect(page.locator("#name")).to_have_text("=</script><img src=x>")
    press(page, "rc")
    page.keyboard.type('@a, "b" <b>')
    assert table(saved(page, tmp_path / "d.csv")) == [
        {"case": "'=</script><img src=x>", "structure": "", "decision": "reject", "comment": '\'@a, "b" <b>'}
    ]
    page.evaluate("localStorage.clear()")
    page.set_input_files("#load", tmp_path / "d.csv")
    expect(page.locator("#structures td").nth(6)).to_have_text('@a, "b" <b>')
    assert not page.locator("main img, main b").count()
    page.click("[data-sort=volume_ml]")
    expect(page.locator("#cases td").first).to_have_text("case499")
    page.select_option("#structure", "b")
    page.select_option("#status", "doubtful")
    page.fill("#least", "100")
    page.fill("#confidence", "0.5")
    expect(page.locator("#count")).to_have_text("31 of 500 cases")
    expect(page.locator("#name")).to_have_text("case100")


def test_slices_scroll_from_an_uncertain_place_and_outlines_turn_off(page, out):
    def colours():
        pixels = "canvas.getContext('2d').getImageData(0, 0, 512, 512).data"
        script = f"(canvas) => {pixels}.filter((red, i, all) => i % 4 == 0 && red != all[i + 2]).length"
        return [canvas.evaluate(script) for canvas in page.locator("canvas").all()]

    page.goto((out / "report.html").as_uri())
    page.wait_for_selector("#surfaces img")
    assert min(colours()) > 100
    slider = page.locator("input[type=range]").nth(1)
    before = int(slider.input_value())
    press(page, ["2", "ArrowUp", "o"])
    assert (int(slider.input_value()), colours()) == (before + 1, [0, 0, 0])


def test_the_whole_loop(page, out, tmp_path, capsys):
    page.goto((out / "report.html").as_uri())
    page.click("[data-sort=name]")
    page.click("#cases tr")
    press(page, "asssrjr")
    page.reload()
    decisions = saved(page, tmp_path / "decisions.csv")
    assert [[*row.values()][:3] for row in table(decisions)] == [
        ["case6", "", "accept"],
        ["case6", "twin", "reject"],
        ["case7", "", "reject"],
    ]
    labels = {name: read_volume(out / f"{name}.nii.gz", dtype=None) for name in results(out)}
    write_volume(corrected := labels["case8"].with_data(labels["case8"].data.roll(1, 0)), out / "case8.nii.gz")

    made = tmp_path / "set"
    assert run("export", out, "--decisions", decisions, "--out", made) == 0
    description = json.loads((made / "dataset.json").read_text())
    assert description["labels"] == {"background": 0, "organ": 1, "neighbour": 2, "twin": 3, "ignore": 4}
    partly, whole = (read_volume(path).data for path in sorted(made.glob("labelsTr/*")))
    assert torch.equal(whole, corrected.data.clamp_max(3))
    assert (partly[labels["case6"].data.roll(3, 1) == 4] == 4).all() and torch.equal(
        partly == 1, labels["case6"].data == 1
    )
    assert run("export", out, "--out", made) == 1

    config = config_file(tmp_path / "brief.yaml", replace(QUICK, tuning=replace(QUICK.tuning, steps=3)))
    assert run("train", made, "--config", config, "--out", tmp_path / "next.mpam") == 0
    assert [each.summary.cases for each in Atlas.load(tmp_path / "next.mpam").structures] == [2, 2, 1]
