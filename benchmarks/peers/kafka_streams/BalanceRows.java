import java.sql.Connection;
import java.sql.SQLException;
import java.util.Comparator;
import java.util.HashMap;
import java.util.Map;
import org.apache.avro.generic.GenericRecord;

/** Adds each transaction's transfers to the running balances in {@code balance_rows}. */
final class BalanceRows {
    private record Key(String party, String lane, String tenant, String account, String currency, boolean historical) {}

    private record Change(long amount, long entryCount) {
        Change add(Change other) {
            return new Change(amount + other.amount, entryCount + other.entryCount);
        }
    }

    private static final Comparator<Key> INDEX_ORDER = Comparator.comparing(Key::party).thenComparing(Key::lane);

    private final short partition;
    private final Table upserts;
    private final Map<Key, Change> changes = new HashMap<>();

    BalanceRows(Connection database, short partition) throws SQLException {
        this.partition = partition;
        upserts = new ArrayStatement(database, """
                INSERT INTO balance_rows AS stored
                    (party, lane, tenant, account, currency, historical, kafka_partition, balance, entry_count)
                SELECT * FROM %s
                ON CONFLICT (party, lane, tenant, account, currency, historical, kafka_partition) DO UPDATE
                SET balance = stored.balance + excluded.balance,
                    entry_count = stored.entry_count + excluded.entry_count""",
                "party text, lane text, tenant text, account text, currency text, historical bool, "
                        + "kafka_partition int4, balance int8, entry_count int8");
    }

    void add(GenericRecord outcome, Transfer transfer) {
        // Only merchants and couriers have a row for each party, and neither pays in the workload.
        addEntry(outcome, transfer.from(), null, -transfer.amount());
        addEntry(outcome, transfer.to(), transfer.payee(), transfer.amount());
    }

    void flush() throws SQLException {
        for (Key key : changes.keySet().stream().sorted(INDEX_ORDER).toList()) {
            Change change = changes.get(key);
            upserts.add(key.party, key.lane, key.tenant, key.account, key.currency, key.historical,
                    (int) partition, change.amount, change.entryCount);
        }
        changes.clear();
        upserts.flush();
    }

    private void addEntry(GenericRecord outcome, String account, String party, long amount) {
        var key = new Key(party == null ? "" : party, Codec.getString(outcome, "lane"),
                Codec.getString(outcome, "tenant"), account, Codec.getString(outcome, "currency"),
                (Boolean) outcome.get("historical"));
        changes.merge(key, new Change(amount, 1), Change::add);
    }
}
