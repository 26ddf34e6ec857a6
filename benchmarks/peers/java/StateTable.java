import java.sql.SQLException;
import java.util.Arrays;
import java.util.Collection;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;

/** Buffers the last row for each key, so that a flush needs one upsert per key. */
final class StateTable implements Table {
    interface Writer {
        void write(Collection<Object[]> rows) throws SQLException;
    }

    private final int keyColumnCount;
    private final Writer writer;
    private final Map<List<Object>, Object[]> rows = new LinkedHashMap<>();

    /** The table's first {@code keyColumnCount} columns are its primary key. */
    StateTable(int keyColumnCount, Writer writer) {
        this.keyColumnCount = keyColumnCount;
        this.writer = writer;
    }

    @Override
    public void add(Object... row) {
        rows.put(Arrays.asList(row).subList(0, keyColumnCount), row);
    }

    @Override
    public void flush() throws SQLException {
        writer.write(rows.values());
        rows.clear();
    }
}
