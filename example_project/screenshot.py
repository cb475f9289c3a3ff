"""`python -m example_project.screenshot` takes the README's picture of the example's asset graph.

The browser test shows the example through the same web server and browser.
"""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote
from urllib.request import urlopen

from tests.services import eventually, free_ports, program, running

if TYPE_CHECKING:
    from playwright.sync_api import FloatRect, Page

PROJECT = Path(__file__).parent.parent
PICTURE = PROJECT / "docs/images/lineage.png"
GROUP_BOXES = "foreignObject.group"
MARGIN = 16
SETTLE_MILLISECONDS = 3_000
"""For the graph to stop moving, and for its icons to load."""


def demo_environment(folder: Path) -> dict[str, str]:
    """Environment variables that put the lake, and a Dagster instance without telemetry, in `folder`."""
    (folder / "dagster.yaml").write_text("telemetry:\n  enabled: false\nnux:\n  enabled: false\n")
    return {**os.environ, "DAGSTER_HOME": str(folder), "LAKE_ROOT": str(folder / "lake")}


@contextmanager
def demo_web_server(environment: Mapping[str, str]) -> Iterator[str]:
    """Run the demo, and yield the URL of a Dagster web server that shows it."""
    demo = [sys.executable, "-m", "example_project.demo"]
    subprocess.run(demo, env=environment, cwd=PROJECT, check=True, stdout=subprocess.DEVNULL)
    [port] = free_ports(1)
    options = ["--host", "127.0.0.1", "--port", str(port), "--workspace", "workspace.yaml"]
    with running(
        [Path(sys.executable).with_name("dagster-webserver"), *options], env=environment, cwd=PROJECT
    ):
        url = f"http://127.0.0.1:{port}"
        eventually(lambda: urlopen(f"{url}/server_info").close())
        yield url


@contextmanager
def browser_page() -> Iterator["Page"]:
    """Yield a Chromium page that can reach only 127.0.0.1."""
    from playwright.sync_api import sync_playwright  # `make test` imports this module without Playwright.

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program("chromium"))
        page = browser.new_page(viewport={"width": 2400, "height": 4000})
        page.set_default_timeout(60_000)
        page.route(lambda url: not url.startswith("http://127.0.0.1:"), lambda route: route.abort())
        yield page
        browser.close()


def open_asset_graph(page: "Page", url: str, selection: str = "") -> None:
    """Show the assets that `selection` matches, or all of them, with every group expanded."""
    page.goto(f"{url}/asset-groups~{quote(selection)}/" if selection else f"{url}/asset-groups")
    page.locator(GROUP_BOXES).first.wait_for()
    page.get_by_text("Hide navigation").click()
    page.keyboard.press("Alt+e")  # Expands the groups.


def area_of_groups(page: "Page") -> "FloatRect":
    """The rectangle around all groups of the graph, with a margin."""
    boxes = [box for group in page.locator(GROUP_BOXES).all() if (box := group.bounding_box())]
    left = min(box["x"] for box in boxes) - MARGIN
    top = min(box["y"] for box in boxes) - MARGIN
    right = max(box["x"] + box["width"] for box in boxes) + MARGIN
    bottom = max(box["y"] + box["height"] for box in boxes) + MARGIN
    return {"x": left, "y": top, "width": right - left, "height": bottom - top}


def main() -> None:
    with (
        tempfile.TemporaryDirectory() as folder,
        demo_web_server(demo_environment(Path(folder))) as url,
        browser_page() as page,
    ):
        open_asset_graph(page, url, 'not group:"lake_maintenance"')
        page.get_by_text("Passed").first.wait_for()  # Statuses load after the graph.
        page.wait_for_timeout(SETTLE_MILLISECONDS)
        page.screenshot(path=PICTURE, clip=area_of_groups(page))
    print(f"Wrote {PICTURE.relative_to(PROJECT)}.")


if __name__ == "__main__":
    main()
