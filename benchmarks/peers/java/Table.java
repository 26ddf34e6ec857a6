import java.sql.Connection;
import java.sql.SQLException;
import java.util.Arrays;

/** Buffers one table's rows until the next transaction. */
interface Table {
    interface Factory {
        Table open(Connection database, String name) throws SQLException;
    }

    /** Buffers a row. Its values must match the order and exact types of the table's columns. */
    void add(Object... row);

    void flush() throws SQLException;

    static Object[] concatenateValues(Object[] leadingValues, Object... otherValues) {
        Object[] row = Arrays.copyOf(leadingValues, leadingValues.length + otherValues.length);
        System.arraycopy(otherValues, 0, row, leadingValues.length, otherValues.length);
        return row;
    }
}
