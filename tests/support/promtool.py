"""Finds `promtool` on PATH or downloads it from Debian, because conda-forge's build omits it."""

import shutil

from orderlane.compose.packages import fetch_cached
from tests.support.debian import open_apt_client, run_checked


def run_promtool(*arguments, input=""):
    program = (
        shutil.which("promtool")
        or fetch_cached("apt", ["promtool"], _download_promtool) / "promtool"
    )
    run_checked(program, *arguments, input=input)


def _download_promtool(_, entry, __):
    with open_apt_client(entry, "promtool") as debian:
        # Older Debian releases ship promtool in the Prometheus server package.
        separate_package = debian.query_cache("search", "--names-only", "^promtool$")
        files = debian.extract_packages("promtool" if separate_package else "prometheus")
        (files / "usr" / "bin" / "promtool").rename(entry / "promtool")
