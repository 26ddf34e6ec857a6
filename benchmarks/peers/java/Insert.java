import java.sql.Connection;
import java.sql.PreparedStatement;
import java.sql.SQLException;
import java.util.Collection;

/** A prepared {@link InsertStatement}, run as a JDBC batch. */
final class Insert {
    private final InsertStatement definition;
    private final PreparedStatement statement;

    Insert(Connection database, String table, int keyColumnCount) throws SQLException {
        definition = InsertStatement.build(database, table, keyColumnCount);
        statement = database.prepareStatement(definition.sql());
    }

    void run(Collection<Object[]> rows) throws SQLException {
        if (rows.isEmpty()) return;
        for (Object[] row : rows) {
            for (int column = 0; column < row.length; column++) definition.bindValue(statement, column, row[column]);
            statement.addBatch();
        }
        statement.executeBatch();
    }
}
