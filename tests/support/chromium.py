"""Finds Chromium on PATH, or else unpacks Debian's build into the cache without root."""

import os
import shutil
import subprocess
from contextlib import contextmanager
from xml.sax.saxutils import escape

from filelock import FileLock
from playwright.sync_api import sync_playwright

from orderlane.compose.packages import get_cache_directory

_PACKAGES = "chromium", "fonts-liberation", "fonts-dejavu-core"
# An empty dpkg status file makes apt fetch every library, including installed libraries. The
# system's apt hooks are cleared, because they would modify the host.
_APT_CONFIG = """
Dir::State "{0}/state";
Dir::State::status "{0}/status";
Dir::Cache "{0}/cache";
Debug::NoLocking "true";
Acquire::Languages "none";
APT::Install-Recommends "false";
#clear APT::Update::Pre-Invoke;
#clear APT::Update::Post-Invoke;
#clear APT::Update::Post-Invoke-Success;
"""
_FONT_CONFIG = (
    "<fontconfig><dir>{0}/usr/share/fonts</dir><cachedir>{0}/fonts</cachedir></fontconfig>"
)
# This name resolves to loopback, but the browser does not treat its origin as a secure context.
INSECURE_HOST = "console.test"
_LOOPBACK_ONLY_FLAGS = [
    f"--host-resolver-rules=MAP {INSECURE_HOST} 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--no-proxy-server",
]


@contextmanager
def launch_chromium():
    executable, variables = find_chromium()
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=executable, env=os.environ | variables, args=_LOOPBACK_ONLY_FLAGS
        )
        yield browser
        browser.close()


def find_chromium():
    """Returns the executable and the environment variables that it needs."""
    if executable := shutil.which("chromium"):
        return executable, {}
    root = get_cache_directory() / "chromium"
    root.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(root.with_suffix(".lock")):
        if not (root / "complete").exists():
            shutil.rmtree(root, ignore_errors=True)
            _download_chromium(root)
            (root / "complete").touch()
    (root / "fonts.conf").write_text(_FONT_CONFIG.format(escape(str(root))))
    patterns = "usr/lib/*-linux-*", "usr/lib/*-linux-*/pulseaudio", "lib/*-linux-*"
    return root / "usr/lib/chromium/chromium", {
        "LD_LIBRARY_PATH": ":".join(
            str(path) for pattern in patterns for path in root.glob(pattern)
        ),
        "FONTCONFIG_FILE": str(root / "fonts.conf"),
    }


def _download_chromium(root):
    assert shutil.which("apt-get"), "install Chromium, and put it on PATH as `chromium`"
    apt_directory = root / "apt"
    for directory in "state/lists/partial", "cache/archives/partial":
        (apt_directory / directory).mkdir(parents=True)
    (apt_directory / "status").touch()
    (apt_directory / "apt.conf").write_text(_APT_CONFIG.format(apt_directory))
    command = ["apt-get", "-qq", "-c", apt_directory / "apt.conf"]
    # An unrelated apt source may fail. If Debian's source fails, `install` reports it.
    subprocess.run([*command, "update"])
    subprocess.run([*command, "install", "--download-only", *_PACKAGES], check=True)
    for package in sorted(apt_directory.glob("cache/archives/*.deb")):
        # libc must match the system's loader.
        if not package.name.startswith("libc6_"):
            subprocess.run(["dpkg", "-x", package, root], check=True)
    shutil.rmtree(apt_directory)
