import java.sql.Connection;
import java.sql.SQLException;
import java.util.HashMap;
import java.util.Map;
import java.util.TreeMap;
import org.apache.avro.generic.GenericRecord;

/** Writes {@code resource_rows}, which holds the merchants and the couriers. */
final class ResourceRows {
    private final short partition;
    private final Table inserts, updates;
    private final Map<Long, Resource> changes = new HashMap<>();
    /** The immutable values of each resource that has no row yet. */
    private final Map<Long, Object[]> identities = new HashMap<>();

    ResourceRows(Connection database, short partition) throws SQLException {
        this.partition = partition;
        inserts = new CopyTable(database, """
                resource_rows (resource_key, capacity, reserved, committed, occupied,
                kind, tenant, lane, resource_id, kafka_partition)""");
        updates = new ArrayStatement(database, """
                UPDATE resource_rows stored SET capacity = input.capacity, reserved = input.reserved,
                    committed = input.committed, occupied = input.occupied
                FROM %s WHERE stored.resource_key = ANY(ARRAY[input.resource_key])""",
                "resource_key int8, capacity int8, reserved int4, committed int4, occupied int4");
    }

    /** {@code step} is null for SET-MERCHANT and SET-COURIER. */
    void add(Step step, GenericRecord outcome, Resource resource) {
        long key = OneRowLayout.buildRowKey(partition, resource.creationSequence);
        changes.put(key, resource);
        if (resource.creationSequence != Codec.getLong(outcome, "sequence")) return;
        String kind = step != null ? step.kind : outcome.get("merchant_id") != null ? "merchant" : "courier";
        identities.put(key, new Object[] {
            kind, Codec.getString(outcome, "tenant"), Codec.getString(outcome, "lane"),
            Codec.getString(outcome, kind + "_id"), partition,
        });
    }

    void flush() throws SQLException {
        new TreeMap<>(changes).forEach((key, resource) -> {
            Object[] values = {
                key, resource.capacity == Resource.UNLIMITED ? null : resource.capacity,
                resource.getCount(Resource.Slot.RESERVED), resource.getCount(Resource.Slot.COMMITTED),
                resource.getCount(Resource.Slot.OCCUPIED),
            };
            Object[] identity = identities.remove(key);
            if (identity == null) updates.add(values);
            else inserts.add(Table.concatenateValues(values, identity));
        });
        changes.clear();
        updates.flush();
        inserts.flush();
    }
}
