"""Headless Chromium, which can reach no other machine."""

import os
import shutil

from support.needs import require


def headless_browser(folder):
    """The command, which keeps its profile in `folder`."""
    browser = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    require(browser, "this needs Chromium; `apt-get install chromium`")
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
    flags += ["--disable-component-update", "--disable-sync", f"--user-data-dir={folder / 'profile'}"]
    flags += ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    return [browser, *flags, *["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)]  # or it will not start
