import shutil

import pytest
from playwright.sync_api import sync_playwright

from meshplan._cli.main import main


@pytest.fixture
def command(capsys):
    """Runs `meshplan` in this process, which has already paid for importing torch.

    It returns the exit status, the output and the errors.
    """

    def run(*arguments):
        try:
            status = main(list(map(str, arguments)))
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


@pytest.fixture(scope="module")
def browser():
    if (chromium := shutil.which("chromium") or shutil.which("chromium-browser")) is None:
        pytest.skip("chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def open_report(browser, tmp_path):
    """Whatever a test does on the page must bring no error, dialog or request."""
    output, faults = tmp_path / "report.html", []
    page = browser.new_page(offline=True, has_touch=True)
    page.on("console", lambda message: faults.append(message.text))
    page.on("pageerror", lambda error: faults.append(error))
    page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
    page.on("request", lambda sent: sent.url == output.as_uri() or faults.append(sent.url))

    def open_report(*arguments):
        assert main(["report", *arguments, "--output", str(output)]) == 0
        page.goto(output.as_uri())
        return page

    yield open_report
    page.close()
    assert faults == []
