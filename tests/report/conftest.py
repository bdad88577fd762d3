import shutil

import matplotlib
import numpy as np
import pytest
import xarray as xr
from matplotlib.figure import Figure

from tests.support import blobs

HOSTILE_CLASSES = [
    "<script>document.title = 'ran'</script>",
    '"><img src=x onerror=alert(1)>',
    "$a^$ {{ 7*7 }}",
    "_hidden",
    "猫と犬",
    "line\nbreak\x00\u202e" + "long " * 2000 + "end",
]
HOSTILE_FEATURES = ["</style><b>bold</b>", "$\\frac$", "_x", "عرض", "&amp; ]]>", "wide" * 500]


@pytest.fixture
def ax():
    return Figure(layout="constrained").add_subplot()


@pytest.fixture
def pyplot():
    matplotlib.use("agg")
    from matplotlib import pyplot

    yield pyplot
    pyplot.close("all")


@pytest.fixture
def hostile():
    X, y = blobs(n_classes=len(HOSTILE_CLASSES))
    named = xr.DataArray(X, dims=("sample", "feature"), coords={"feature": HOSTILE_FEATURES})
    return named, np.array(HOSTILE_CLASSES, object)[y]


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or pytest.skip("chromium is not installed")
    playwright = pytest.importorskip("playwright.sync_api")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=program, args=["--disable-gpu", "--disable-quic"])
        yield browser
        browser.close()
