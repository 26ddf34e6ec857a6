import java.sql.Connection;
import java.sql.SQLException;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.TreeMap;
import org.apache.avro.generic.GenericRecord;

/** Writes {@code order_rows}, {@code open_order_rows} and {@code allocation_rows}, for the food lifecycle. */
final class OrderRows {
    /** An order's steps since the last flush. The outcome and the data are those of the last step. */
    private static final class Change {
        Step firstStep, lastStep;
        GenericRecord outcome;
        ProjectionData data;
        /** Null if no step changed the state. */
        Long enteredAt;
    }

    /** The values by which Orderlane's policies find an open order. */
    private record PolledState(String state, Long enteredAt, String queue, Long queueTime) {}

    private static final long EARLIEST_MICROS = -62_135_596_800_000_000L;
    private static final PolledState NOT_POLLED = new PolledState(null, null, null, null);
    private static final PolledState QUEUED = new PolledState(null, null, "dispatch", EARLIEST_MICROS);
    private static final String MATCHES_KEY = "stored.order_key = ANY(ARRAY[input.order_key])";

    private final short partition;
    private final Table inserts, updates, openInserts, openUpdates, openDeletes, allocations;
    private final Map<Long, Change> changes = new HashMap<>();

    OrderRows(Connection database, short partition) throws SQLException {
        this.partition = partition;
        inserts = new CopyTable(database, """
                order_rows (order_key, updated_at, entered_at, open_hold, captured, version, attempt, active,
                payment_status, merchant_slot, delivery, courier_id, state,
                goods, discount, delivery_fee, tip, service_fee, total, created_at, refunded, historical,
                tenant, lane, order_id, lifecycle, merchant_id, currency, customer_id, payment_ref, payment_method,
                kafka_partition, terms_version, tax, adjusted)""");
        updates = new ArrayStatement(database, """
                UPDATE order_rows stored SET updated_at = input.updated_at,
                    entered_at = coalesce(input.entered_at, stored.entered_at), open_hold = input.open_hold,
                    captured = input.captured, version = input.version, attempt = input.attempt,
                    active = input.active, payment_status = input.payment_status,
                    merchant_slot = input.merchant_slot, delivery = input.delivery, courier_id = input.courier_id,
                    state = input.state
                FROM %s WHERE\s""" + MATCHES_KEY,
                "order_key int8, updated_at int8, entered_at int8, open_hold int8, captured int8, version int4, "
                        + "attempt int4, active bool, payment_status text, merchant_slot text, delivery text, "
                        + "courier_id text, state text");
        openInserts = new CopyTable(
                database, "open_order_rows (order_key, state, entered_at, queue, queue_time, kafka_partition)");
        openUpdates = new ArrayStatement(database, """
                UPDATE open_order_rows stored SET state = input.state, entered_at = input.entered_at,
                    queue = input.queue, queue_time = input.queue_time
                FROM %s WHERE\s""" + MATCHES_KEY,
                "order_key int8, state text, entered_at int8, queue text, queue_time int8");
        openDeletes = new ArrayStatement(
                database, "DELETE FROM open_order_rows stored USING %s WHERE " + MATCHES_KEY, "order_key int8");
        allocations = new CopyTable(
                database, "allocation_rows (order_key, attempt, kafka_partition, lane, courier_id)");
    }

    void add(Step step, GenericRecord outcome, ProjectionData data) {
        long key = OneRowLayout.buildRowKey(partition, data.orderCreationSequence);
        Change change = changes.computeIfAbsent(key, _ -> new Change());
        if (change.firstStep == null) change.firstStep = step;
        change.lastStep = step;
        change.outcome = outcome;
        change.data = data;
        if (step == Step.ALLOCATE) {
            allocations.add(
                    key, 1, partition, Codec.getString(outcome, "lane"), Codec.getString(outcome, "courier_id"));
        } else {
            change.enteredAt = data.recordedAt;
        }
    }

    void flush() throws SQLException {
        // In key order, consecutive rows share heap and index pages.
        new TreeMap<>(changes).forEach((key, change) -> {
            addOrderRow(key, change);
            addOpenOrderRow(key, change);
        });
        changes.clear();
        for (Table table : List.of(updates, inserts, openDeletes, openUpdates, openInserts, allocations)) {
            table.flush();
        }
    }

    private void addOrderRow(long key, Change change) {
        GenericRecord outcome = change.outcome;
        Step step = change.lastStep;
        long total = Codec.getLong(outcome, "total"), captured = Codec.getLong(outcome, "captured");
        String courierId = Codec.getString(outcome, "courier_id");
        Object[] mutableValues = {
            key, change.data.updatedAt, change.enteredAt, total - captured, captured, outcome.get("version"),
            courierId == null ? 0 : 1, step != Step.SETTLE, step.getPaymentStatus(), getMerchantSlot(step),
            getDeliveryStage(step), courierId, step.to,
        };
        if (change.firstStep != Step.SUBMIT) {
            updates.add(mutableValues);
            return;
        }
        inserts.add(Table.concatenateValues(mutableValues,
                outcome.get("goods"), outcome.get("discount"), outcome.get("delivery_fee"), outcome.get("tip"),
                outcome.get("service_fee"), total, change.data.createdAt, 0L, outcome.get("historical"),
                Codec.getString(outcome, "tenant"), Codec.getString(outcome, "lane"),
                Codec.getString(outcome, "order_id"), "food", Codec.getString(outcome, "merchant_id"),
                Codec.getString(outcome, "currency"), Codec.getString(outcome, "customer_id"),
                Codec.getString(outcome, "payment_ref"), "card", partition, 1, 0L, 0L));
    }

    private void addOpenOrderRow(long key, Change change) {
        boolean isNew = change.firstStep == Step.SUBMIT;
        if (change.lastStep == Step.SETTLE) {
            if (!isNew) openDeletes.add(key);
            return;
        }
        PolledState polled = getPolledState(change.lastStep.to, change.enteredAt);
        if (isNew) {
            openInserts.add(key, polled.state, polled.enteredAt, polled.queue, polled.queueTime, partition);
        } else if (!polled.equals(getPolledState(change.firstStep.from, null))) {
            openUpdates.add(key, polled.state, polled.enteredAt, polled.queue, polled.queueTime);
        }
    }

    private static PolledState getPolledState(String state, Long enteredAt) {
        return switch (state) {
            case "ready" -> QUEUED;
            case "submitted", "completed" -> new PolledState(state, enteredAt, null, null);
            default -> NOT_POLLED;
        };
    }

    private static String getMerchantSlot(Step step) {
        return switch (step) {
            case ACCEPT -> "reserved";
            case PREPARE -> "occupied";
            default -> null;
        };
    }

    private static String getDeliveryStage(Step step) {
        return switch (step) {
            case SUBMIT, ACCEPT, PREPARE, READY -> null;
            case ALLOCATE -> "proposed";
            case ASSIGN -> "committed";
            case ARRIVE -> "arrived";
            case PICKUP -> "picked_up";
            case DELIVERING -> "in_delivery";
            case PAYABLE, PAY_OK, SETTLE -> "delivered";
        };
    }
}
