import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from refgrad.reports import write_reports
from refgrad.reports.summary import Summary

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs chromium on the PATH")


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def show(browser, tmp_path):
    """Opens a report, which must raise no error and load nothing but itself."""
    page, troubles = browser.new_page(offline=True), []
    address = (tmp_path / "report.html").as_uri()
    page.on("pageerror", lambda error: troubles.append(error))
    page.on("console", lambda message: troubles.append(message.text))
    page.on("request", lambda request: request.url == address or troubles.append(request.url))

    def show(records, gaps=()):
        write_reports(Summary(records, gaps), tmp_path)
        page.goto(address)
        return page

    yield show
    page.close()
    assert not troubles


def test_the_grid_and_the_filters_choose_cases(show, records):
    page = show(records, ["shard 1/3 is missing"])
    expect(page.get_by_role("alert")).to_contain_text("shard 1/3 is missing")
    expect(page.locator("thead th")).to_have_text(["", "float32", "bfloat16", "float64"])
    cases = page.locator("#cases details")
    page.get_by_label("tanh in float32: 2 of 3 refuted").click()
    expect(cases.locator(".badge")).to_have_text(["refuted", "refuted", "certified"])
    page.get_by_role("button", name="Clear").click()
    expect(cases).to_have_count(8)
    page.get_by_label("Verdict").select_option("error")
    expect(cases).to_contain_text(["sin("])
    page.get_by_role("button", name="Clear").click()
    page.get_by_label("Search").fill("EXP bfloat")
    expect(cases).to_have_count(1)
    expect(page.locator("#failures")).to_be_hidden()


def test_a_failure_has_its_explanation_its_command_and_its_picture(show, records):
    failure = show(records).locator("#failures details").first
    for text in ("2 of 3 shapes fail", "x is wrong", "again 9", "x: the last row"):
        expect(failure).to_contain_text(text)
    pixels = failure.locator("canvas").evaluate(
        "canvas => [...canvas.getContext('2d').getImageData(0, 0, 2, 2).data]"
    )
    assert [pixels[i] > 2 * pixels[i + 1] for i in (0, 4, 8, 12)] == [False, False, True, True]


def test_a_users_text_stays_text(show, hostile):
    page = show([hostile], [hostile.case])
    page.locator("#cases summary").click()
    expect(page.locator("#cases pre").first).to_contain_text("<img src=x onerror=")
    expect(page.get_by_role("alert")).to_contain_text("</script>[bold]:smile: {{7*7}}")
    assert page.locator("img").count() == 0
    assert page.title().startswith("refgrad")


def test_ten_thousand_cases_are_drawn_a_page_at_a_time(show, records):
    many = [
        records[3 if i % 50 == 0 else 0].model_copy(
            update={"case": f"case {i}.", "form": f"form {i}", "target": f"op{i % 211}"}
        )
        for i in range(10_000)
    ]
    page = show(many)
    cases = page.locator("#cases details")
    expect(page.locator("#cases h2")).to_have_text("10,000 cases")
    assert page.locator("*").count() < 4000
    page.locator("#cases").get_by_role("button", name="Show more").click()
    expect(cases).to_have_count(200)
    page.get_by_label("Search").fill("9999.")
    expect(cases).to_contain_text(["case 9999."])
