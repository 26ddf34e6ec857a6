import java.nio.ByteBuffer;
import java.nio.charset.StandardCharsets;
import java.sql.Connection;
import java.sql.SQLException;
import java.time.OffsetDateTime;
import org.postgresql.PGConnection;
import org.postgresql.copy.CopyIn;
import org.postgresql.copy.CopyManager;

/** Writes an append-only table with binary COPY, which uses less server CPU than batched INSERTs. */
final class CopyTable implements Table {
    /** The binary format's signature, then no flags and no extension. */
    private static final byte[] HEADER = "PGCOPY\n\377\r\n\0\0\0\0\0\0\0\0\0".getBytes(StandardCharsets.ISO_8859_1);
    /** PostgreSQL counts time from the year 2000. */
    private static final long EPOCH_SECOND = 946_684_800;

    private final CopyManager copyManager;
    private final String statement;
    private ByteBuffer buffer = ByteBuffer.allocate(1 << 16).put(HEADER);

    /** {@code name} can end with a parenthesized list of columns. */
    CopyTable(Connection database, String name) throws SQLException {
        copyManager = database.unwrap(PGConnection.class).getCopyAPI();
        statement = "COPY " + name + " FROM STDIN (FORMAT binary)";
    }

    @Override
    public void add(Object... row) {
        ensureCapacity(2).putShort((short) row.length);
        for (Object value : row) {
            switch (value) {
                case null -> ensureCapacity(4).putInt(-1);
                case String text -> put(text.getBytes(StandardCharsets.UTF_8));
                case byte[] bytes -> put(bytes);
                case Short number -> ensureCapacity(6).putInt(2).putShort(number);
                case Boolean flag -> ensureCapacity(5).putInt(1).put((byte) (flag ? 1 : 0));
                case Integer number -> ensureCapacity(8).putInt(4).putInt(number);
                case Long number -> ensureCapacity(12).putInt(8).putLong(number);
                case OffsetDateTime time -> ensureCapacity(12).putInt(8)
                        .putLong((time.toEpochSecond() - EPOCH_SECOND) * 1_000_000 + time.getNano() / 1000);
                default -> throw new IllegalArgumentException("No binary COPY encoding for " + value.getClass());
            }
        }
    }

    @Override
    public void flush() throws SQLException {
        if (buffer.position() == HEADER.length) return;
        ensureCapacity(2).putShort((short) -1);
        CopyIn copy = copyManager.copyIn(statement);
        copy.writeToCopy(buffer.array(), 0, buffer.position());
        copy.endCopy();
        buffer.position(HEADER.length);
    }

    private void put(byte[] bytes) {
        ensureCapacity(4 + bytes.length).putInt(bytes.length).put(bytes);
    }

    private ByteBuffer ensureCapacity(int bytes) {
        if (buffer.remaining() < bytes) {
            buffer = ByteBuffer.allocate(2 * buffer.capacity() + bytes).put(buffer.flip());
        }
        return buffer;
    }
}
