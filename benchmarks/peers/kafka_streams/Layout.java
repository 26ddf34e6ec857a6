import java.sql.Connection;
import java.sql.SQLException;
import org.apache.avro.generic.GenericRecord;

/** Buffers outcomes as the rows of one set of tables. */
interface Layout {
    void addOutcome(GenericRecord outcome, ProjectionData projectionData);

    void flush() throws SQLException;

    /** Writes the tables of tables.sql. */
    record Normalized(Tables tables) implements Layout {
        Normalized(Connection database) throws SQLException {
            this(new Tables(database, CopyTable::new, false));
        }

        @Override
        public void addOutcome(GenericRecord outcome, ProjectionData projectionData) {
            new Projection(tables, outcome, projectionData).addRows();
        }

        @Override
        public void flush() throws SQLException {
            tables.flush();
        }
    }
}
