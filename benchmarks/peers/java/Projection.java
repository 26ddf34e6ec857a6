import java.time.Instant;
import java.time.OffsetDateTime;
import java.time.ZoneOffset;
import java.time.temporal.ChronoUnit;
import org.apache.avro.generic.GenericRecord;

/** Converts one outcome to table rows. */
final class Projection {
    private final Tables tables;
    private final GenericRecord outcome;
    private final ProjectionData projectionData;
    private final String tenant, lane, orderId, operationId, merchantId, courierId, customerId, currency;
    private final OffsetDateTime at, recordedAt;
    private int ordinal;

    Projection(Tables tables, GenericRecord outcome, ProjectionData projectionData) {
        this.tables = tables;
        this.outcome = outcome;
        this.projectionData = projectionData;
        tenant = getString("tenant");
        lane = getString("lane");
        orderId = getString("order_id");
        operationId = getString("operation_id");
        merchantId = getString("merchant_id");
        courierId = getString("courier_id");
        customerId = getString("customer_id");
        currency = getString("currency");
        at = toDateTime(getLong("at"));
        recordedAt = toDateTime(projectionData.recordedAt);
    }

    /** Returns false for a duplicate or a conflict, whose operation id already has a fact. */
    static boolean hasFact(GenericRecord outcome) {
        return !(Boolean) outcome.get("duplicate") && !"operation_conflict".equals(Codec.getString(outcome, "reason"));
    }

    void addRows() {
        String action = getString("action"), status = getString("status"), reason = getString("reason");
        if (!hasFact(outcome)) return;
        tables.facts.add(tenant, lane, operationId, orderId, action, status, reason, null, null,
                outcome.get("partition"), outcome.get("offset"), recordedAt, projectionData.digest);
        if (!status.equals("applied")) return;

        Step step = Step.BY_ACTION.get(action);
        if (step == null) {
            addResource(action.equals("SET-MERCHANT") ? "merchant" : "courier");
            return;
        }
        if (step.kind != null) addResource(step.kind);
        addOrder(step);
        addDelivery(step);
        addHistory(step);
    }

    private void addResource(String kind) {
        Resource resource = projectionData.resource;
        Long capacity = resource.capacity == Resource.UNLIMITED ? null : resource.capacity;
        int reserved = resource.getCount(Resource.Slot.RESERVED);
        int occupied = resource.getCount(Resource.Slot.OCCUPIED);
        if (kind.equals("merchant")) {
            tables.merchants.add(tenant, lane, merchantId, capacity, resource.getInUseCount(), reserved, occupied);
            return;
        }
        String availability = resource.capacity == 0 ? "off_shift" : resource.isFull() ? "busy" : "available";
        tables.couriers.add(tenant, lane, courierId, capacity, resource.getInUseCount(), reserved,
                resource.getCount(Resource.Slot.COMMITTED), occupied, availability);
    }

    private void addOrder(Step step) {
        long total = getLong("total"), captured = getLong("captured");
        tables.orders.add(tenant, lane, orderId, step.to, outcome.get("version"), merchantId, courierId,
                customerId, currency, total, captured, 0L, step.getPaymentStatus(), total - captured,
                toDateTime(projectionData.createdAt), toDateTime(projectionData.updatedAt));
    }

    private void addDelivery(Step step) {
        switch (step) {
            case ALLOCATE -> addDeliveryRow("proposed", "proposed", "pending", "pending", "pending", "open");
            case ASSIGN -> addDeliveryRow("committed", "active", "pending", "pending", "pending", "open");
            case ARRIVE -> addDeliveryRow("committed", "active", "pending", "arrived", "pending", "open");
            case PICKUP -> addDeliveryRow("committed", "active", "picked_up", "completed", "pending", "open");
            case DELIVERING ->
                    addDeliveryRow("committed", "in_delivery", "in_delivery", "completed", "pending", "open");
            case PAYABLE -> addDeliveryRow("completed", "completed", "delivered", "completed", "completed", "open");
            case PAY_OK -> addDeliveryRow("completed", "completed", "delivered", "completed", "completed", "settled");
            default -> {}
        }
    }

    private void addDeliveryRow(
            String assignment, String trip, String leg, String pickup, String dropoff, String financialOutcome) {
        tables.deliveries.add(tenant, lane, orderId, 1, courierId,
                assignment, trip, leg, pickup, dropoff, financialOutcome);
    }

    private void addHistory(Step step) {
        if (step == Step.ALLOCATE) return;
        tables.events.add(tenant, lane, orderId, outcome.get("version"), step.action, step.from, step.to,
                operationId, at);
        for (ProjectionData.Line line : projectionData.lines) {
            tables.lines.add(tenant, lane, orderId, line.sku(), line.quantity(), line.unitPrice(), null);
        }
        switch (step) {
            case SUBMIT -> addTermsRow();
            case ACCEPT -> addCapacityEntry(step, merchantId, 1);
            case READY -> addCapacityEntry(step, merchantId, -1);
            case ASSIGN -> addCapacityEntry(step, courierId, 1);
            case PAYABLE -> addCapacityEntry(step, courierId, -1);
            case SETTLE -> addSettlementRow();
            default -> {}
        }
        for (Transfer transfer : Transfer.listForStep(step, outcome)) addLedgerEntries(transfer);
    }

    private void addCapacityEntry(Step step, String resourceId, int delta) {
        tables.capacity.add(tenant, lane, orderId, operationId, step.kind, resourceId, delta);
    }

    private void addTermsRow() {
        if (!tables.storesState) return;
        tables.terms.add(tenant, lane, orderId, getLong("goods"), getLong("discount"), getLong("delivery_fee"),
                getLong("tip"), getLong("service_fee"), getString("payment_ref"), outcome.get("historical"));
    }

    private void addSettlementRow() {
        var shares = Transfer.Shares.of(outcome);
        tables.settlements.add(tenant, lane, orderId, currency,
                shares.merchant(), shares.courier(), shares.platform(), at, recordedAt);
    }

    private void addLedgerEntries(Transfer transfer) {
        tables.ledger.add(tenant, lane, orderId, operationId, ordinal++,
                transfer.from(), transfer.payer(), currency, -transfer.amount(), at, recordedAt);
        tables.ledger.add(tenant, lane, orderId, operationId, ordinal++,
                transfer.to(), transfer.payee(), currency, transfer.amount(), at, recordedAt);
    }

    private String getString(String field) {
        return Codec.getString(outcome, field);
    }

    private long getLong(String field) {
        return Codec.getLong(outcome, field);
    }

    private static OffsetDateTime toDateTime(long micros) {
        return Instant.EPOCH.plus(micros, ChronoUnit.MICROS).atOffset(ZoneOffset.UTC);
    }
}
