"""Helpers that open pages in Chromium and assert no console message or network request."""

import base64
import io
import shutil
from contextlib import contextmanager

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import sync_playwright

INJECTION_TEXT = "=1+1<img src=x onerror=alert(1)>"


@contextmanager
def launch_chromium():
    if not shutil.which("chromium"):
        pytest.skip("needs chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@contextmanager
def open_page(browser, path):
    page, messages, requests = browser.new_page(), [], []
    for event in ("console", "pageerror", "dialog"):
        page.on(event, lambda message: messages.append(str(message)))
    page.on("request", lambda request: requests.append(request))
    page.goto(path.as_uri())
    yield page
    network_urls = [
        request.url
        for request in requests
        if not (request.is_navigation_request() or request.url[:5] == "data:")
    ]
    page.close()
    assert (messages, network_urls) == ([], [])


def read_table_rows(page, selector):
    """Return the cell texts of each body row of the first table that matches `selector`."""
    rows = page.locator(selector).first.locator("tr:has(td)")
    return rows.evaluate_all("rows => rows.map(r => [...r.cells].map(c => c.innerText.trim()))")


def read_canvas_pixels(page, canvas, *, on_screen=False):
    """Wait until the canvas is drawn, then return its RGB pixels, shape (height, width, 3)."""
    page.wait_for_selector("canvas[aria-busy=true]", state="detached")
    if on_screen:  # A screenshot is slower, but includes CSS transforms.
        png = canvas.screenshot()
    else:
        png = base64.b64decode(canvas.evaluate("canvas => canvas.toDataURL()").partition(",")[2])
    image = Image.open(io.BytesIO(png))
    return np.asarray(image.convert("RGB")).astype(int)
