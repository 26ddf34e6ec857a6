import java.sql.Connection;
import java.sql.SQLException;
import java.util.ArrayList;
import java.util.List;

/** Writes an append-only table with a JDBC batch of INSERTs. */
final class BatchTable implements Table {
    private final Insert insert;
    private final List<Object[]> rows = new ArrayList<>();

    BatchTable(Connection database, String name) throws SQLException {
        insert = new Insert(database, name, 0);
    }

    @Override
    public void add(Object... row) {
        rows.add(row);
    }

    @Override
    public void flush() throws SQLException {
        insert.run(rows);
        rows.clear();
    }
}
