import pytest
from playwright.sync_api import expect

import inspector
from tests.support.browser import chromium, opened

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    with chromium() as started:
        yield started


@pytest.fixture
def show(browser, tmp_path):
    def write_and_open(sources, **options):
        inspector.write_report(sources, tmp_path / "report.html")
        return opened(browser, tmp_path / "report.html", **options)

    return write_and_open
