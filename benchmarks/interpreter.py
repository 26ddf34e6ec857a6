"""Fetches the Python interpreter for `make bench`, and prints its path."""

from orderlane.compose.packages import fetch_conda_environment

if __name__ == "__main__":
    print(fetch_conda_environment("python=3.15") / "bin" / "python")
