from orderlane.projector.storage.bulk import encode_column_arrays


def test_no_rows_are_encoded_as_empty_arrays():
    assert encode_column_arrays({"lane": "text", "size": "bigint"}, []) == {
        "lane": "[]",
        "size": "{}",
    }
