import java.sql.Connection;
import java.sql.PreparedStatement;
import java.sql.SQLException;
import java.util.ArrayList;
import java.util.List;

/** Runs one statement for all buffered rows, which it binds as one array per column. */
final class ArrayStatement implements Table {
    private final PreparedStatement statement;
    private final List<String> types = new ArrayList<>();
    private final List<Object[]> rows = new ArrayList<>();

    /**
     * In {@code template}, %s becomes a relation named {@code input}. {@code columns} defines that relation, as in
     * "order_key int8, state text".
     */
    ArrayStatement(Connection database, String template, String columns) throws SQLException {
        var expressions = new ArrayList<String>();
        for (String column : columns.split(", ")) {
            String[] nameAndType = column.split(" ");
            types.add(nameAndType[1]);
            expressions.add("unnest((SELECT ?::%s[])) AS %s".formatted(nameAndType[1], nameAndType[0]));
        }
        statement = database.prepareStatement(
                template.formatted("(SELECT " + String.join(", ", expressions) + ") input"));
    }

    @Override
    public void add(Object... row) {
        rows.add(row);
    }

    @Override
    public void flush() throws SQLException {
        if (rows.isEmpty()) return;
        for (int column = 0; column < types.size(); column++) {
            // The driver uses the binary format only if the array has a specific element class.
            Object[] values = switch (types.get(column)) {
                case "int8" -> new Long[rows.size()];
                case "int4" -> new Integer[rows.size()];
                case "bool" -> new Boolean[rows.size()];
                default -> new String[rows.size()];
            };
            for (int index = 0; index < values.length; index++) values[index] = rows.get(index)[column];
            statement.setArray(column + 1, statement.getConnection().createArrayOf(types.get(column), values));
        }
        statement.executeUpdate();
        rows.clear();
    }
}
