import java.sql.Connection;
import java.sql.SQLException;

/** A partition's offset, which is updated in the transaction that writes its rows. */
final class Progress {
    private final Connection database;
    private final int partition;
    long nextOffset, decisions;

    Progress(Connection database, int partition) throws SQLException {
        this.database = database;
        this.partition = partition;
        // FOR UPDATE waits for any open transaction of a crashed previous process.
        String sql = "SELECT next_offset, decisions FROM progress WHERE kafka_partition = ? FOR UPDATE";
        try (var query = database.prepareStatement(sql)) {
            query.setInt(1, partition);
            var row = query.executeQuery();
            row.next();
            nextOffset = row.getLong(1);
            decisions = row.getLong(2);
        }
        database.commit();
    }

    void advance(long newOffset, int count) throws SQLException {
        String sql = "UPDATE progress SET next_offset = ?, decisions = decisions + ?"
                + " WHERE kafka_partition = ? AND next_offset = ?";
        try (var update = database.prepareStatement(sql)) {
            update.setLong(1, newOffset);
            update.setInt(2, count);
            update.setInt(3, partition);
            update.setLong(4, nextOffset);
            if (update.executeUpdate() != 1) {
                throw new SQLException("next_offset of partition %d is no longer %d: another process updated it"
                        .formatted(partition, nextOffset));
            }
        }
        nextOffset = newOffset;
        decisions += count;
    }
}
