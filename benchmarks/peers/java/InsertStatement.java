import java.io.Serializable;
import java.sql.Connection;
import java.sql.PreparedStatement;
import java.sql.SQLException;
import java.util.ArrayList;
import java.util.Collections;
import java.util.List;
import java.util.stream.Collectors;

/** The SQL and the JDBC column types of an INSERT of a whole row. */
record InsertStatement(String sql, int[] types) implements Serializable {
    /** Builds an upsert on the first {@code keyColumnCount} columns, or a plain insert if it is 0. */
    static InsertStatement build(Connection database, String table, int keyColumnCount) throws SQLException {
        try (var query = database.prepareStatement("SELECT * FROM " + table)) {
            var metadata = query.getMetaData();
            var columns = new ArrayList<String>();
            var types = new int[metadata.getColumnCount()];
            for (int column = 0; column < types.length; column++) {
                columns.add(metadata.getColumnName(column + 1));
                types[column] = metadata.getColumnType(column + 1);
            }
            String sql = "INSERT INTO %s VALUES (%s)%s".formatted(
                    table,
                    String.join(", ", Collections.nCopies(types.length, "?")),
                    keyColumnCount == 0 ? "" : buildConflictClause(columns, keyColumnCount));
            return new InsertStatement(sql, types);
        }
    }

    void bindValue(PreparedStatement statement, int column, Object value) throws SQLException {
        // A typed null keeps the statement's signature, so the server need not prepare it again.
        if (value == null) statement.setNull(column + 1, types[column]);
        else statement.setObject(column + 1, value);
    }

    private static String buildConflictClause(List<String> columns, int keyColumnCount) {
        return " ON CONFLICT (%s) DO UPDATE SET %s".formatted(
                String.join(", ", columns.subList(0, keyColumnCount)),
                columns.stream().skip(keyColumnCount)
                        .map(column -> column + " = excluded." + column)
                        .collect(Collectors.joining(", ")));
    }
}
