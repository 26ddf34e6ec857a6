import java.io.Serializable;
import java.sql.Connection;
import java.sql.PreparedStatement;
import java.sql.SQLException;
import java.time.Instant;
import java.time.OffsetDateTime;
import java.time.ZoneOffset;
import java.util.Arrays;
import org.apache.flink.api.common.typeinfo.TypeInformation;
import org.apache.flink.api.common.typeinfo.Types;
import org.apache.flink.connector.jdbc.JdbcConnectionOptions;
import org.apache.flink.connector.jdbc.core.datastream.sink.JdbcSink;
import org.apache.flink.types.Row;
import org.apache.flink.util.OutputTag;

/** One table's side output, and the idempotent statement with which Flink's JDBC sink writes its rows. */
record TableOutput(OutputTag<Row> tag, InsertStatement insert) implements Serializable {
    /** {@code keyColumnCount} is 0 for an append-only table, which ignores a repeated row. */
    static TableOutput create(Connection database, String name, int keyColumnCount) throws SQLException {
        var insert = InsertStatement.build(database, name, keyColumnCount);
        if (keyColumnCount == 0) insert = new InsertStatement(insert.sql() + " ON CONFLICT DO NOTHING", insert.types());
        var fieldTypes = Arrays.stream(insert.types()).mapToObj(TableOutput::getFieldType);
        return new TableOutput(new OutputTag<>(name, Types.ROW(fieldTypes.toArray(TypeInformation[]::new))), insert);
    }

    /** Converts times to {@link Instant}, because Flink has no serializer for {@link OffsetDateTime}. */
    static Row createRow(Object[] values) {
        var row = new Row(values.length);
        for (int column = 0; column < values.length; column++) {
            row.setField(column, values[column] instanceof OffsetDateTime time ? time.toInstant() : values[column]);
        }
        return row;
    }

    JdbcSink<Row> buildSink(String namespace) {
        var connection = new JdbcConnectionOptions.JdbcConnectionOptionsBuilder().withUrl(Database.buildUrl());
        Database.buildSettings(namespace)
                .forEach((name, value) -> connection.withProperty((String) name, (String) value));
        return JdbcSink.<Row>builder()
                .withQueryStatement(insert.sql(), this::bindRow)
                .withExecutionOptions(Tuning.buildJdbcOptions())
                .buildAtLeastOnce(connection.build());
    }

    private void bindRow(PreparedStatement statement, Row row) throws SQLException {
        for (int column = 0; column < row.getArity(); column++) {
            Object value = row.getField(column);
            insert.bindValue(statement, column, value instanceof Instant time ? time.atOffset(ZoneOffset.UTC) : value);
        }
    }

    private static TypeInformation<?> getFieldType(int sqlType) {
        return switch (sqlType) {
            case java.sql.Types.VARCHAR -> Types.STRING;
            case java.sql.Types.INTEGER -> Types.INT;
            case java.sql.Types.BIGINT -> Types.LONG;
            case java.sql.Types.TIMESTAMP -> Types.INSTANT;
            default -> throw new IllegalArgumentException("No Flink type for JDBC type " + sqlType);
        };
    }
}
