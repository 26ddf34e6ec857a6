"""Runs the examples of docs/how-to/testing.md."""

from tests.support.manual import extract_code_blocks, read_doc_page


def test_documented_tests_pass(tmp_path, monkeypatch):
    page = read_doc_page("docs/how-to/testing.md")
    [lifecycle] = extract_code_blocks(page, "toml")
    (tmp_path / "laundry.toml").write_text(lifecycle, encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    names = {}

    exec("\n".join(extract_code_blocks(page, "python")), names)

    tests = [function for name, function in names.items() if name.startswith("test_")]
    assert len(tests) == 3
    for run_test in tests:
        run_test()
