import java.util.List;
import org.apache.avro.generic.GenericRecord;

/** Checks version, edge and capacity against the stores. Decisions are assumed to be well formed. */
final class Rules {
    private final Store<Order> orders;
    private final Store<Resource> resources;

    Rules(Store<Order> orders, Store<Resource> resources) {
        this.orders = orders;
        this.resources = resources;
    }

    /** Applies the decision and returns null, or changes no store and returns the rejection reason. */
    String apply(String keyPrefix, GenericRecord decision, GenericRecord outcome, ProjectionData projectionData) {
        String action = Codec.getString(decision, "action");
        var details = (GenericRecord) decision.get("details");
        if (action.equals("SET-MERCHANT") || action.equals("SET-COURIER")) {
            String kind = action.equals("SET-MERCHANT") ? "merchant" : "courier";
            String id = Codec.getString(kind.equals("merchant") ? details : decision, kind + "_id");
            projectionData.resource = setCapacity(keyPrefix + kind + id, Codec.getLong(details, "capacity"), outcome);
            outcome.put(kind + "_id", id);
            return null;
        }
        Step step = Step.BY_ACTION.get(action);
        if (step == null) return "unknown_action";

        String key = keyPrefix + decision.get("order_id");
        Order order = orders.get(key);
        String rejectionReason = validateStep(step, order, decision);
        if (rejectionReason == null && step.kind != null) {
            rejectionReason = moveSlot(keyPrefix, step, order, decision, outcome, projectionData);
        }
        if (rejectionReason == null) {
            if (step == Step.SUBMIT) order = createOrder(details, projectionData);
            applyTransition(step, order, decision, outcome);
            orders.put(key, order);
            projectionData.createdAt = order.createdAt;
            projectionData.updatedAt = order.updatedAt;
            projectionData.orderCreationSequence = order.creationSequence;
        }
        if (order != null) order.copyToOutcome(outcome);
        return rejectionReason;
    }

    private Resource setCapacity(String key, long capacity, GenericRecord outcome) {
        Resource resource = resources.get(key);
        if (resource == null) resource = createResource(outcome);
        resource.capacity = capacity;
        resources.put(key, resource);
        return resource;
    }

    private static String validateStep(Step step, Order order, GenericRecord decision) {
        if (step == Step.SUBMIT) return order == null ? null : "order_exists";
        if (order == null) return "unknown_order";
        if (decision.get("expected_version") instanceof Long expected && expected != order.version) {
            return expected < order.version ? "stale" : "version_ahead";
        }
        if (!order.state.equals(step.from)) return "illegal_transition";
        if (step == Step.ALLOCATE) return order.courierId == null ? null : "illegal_transition";
        if (step == Step.ASSIGN && order.courierId == null) return "no_allocation";
        String courierId = Codec.getString(decision, "courier_id");
        return courierId == null || courierId.equals(order.courierId) ? null : "wrong_courier";
    }

    private String moveSlot(String keyPrefix, Step step, Order order, GenericRecord decision, GenericRecord outcome,
            ProjectionData projectionData) {
        String id = step == Step.ALLOCATE ? Codec.getString(decision, "courier_id")
                : step.kind.equals("courier") ? order.courierId : order.merchantId;
        String key = keyPrefix + step.kind + id;
        Resource resource = resources.get(key);
        if (resource == null && step == Step.ALLOCATE) return "unknown_courier";
        if (resource == null) resource = createResource(outcome);
        if (step.releasedSlot == null && resource.isFull()) return step.kind + "_full";
        resource.move(step.releasedSlot, step.acquiredSlot);
        resources.put(key, resource);
        projectionData.resource = resource;
        return null;
    }

    private static Resource createResource(GenericRecord outcome) {
        var resource = new Resource();
        resource.creationSequence = Codec.getLong(outcome, "sequence");
        return resource;
    }

    private static Order createOrder(GenericRecord details, ProjectionData projectionData) {
        Order order = Order.of(details);
        for (Object item : (List<?>) details.get("lines")) {
            var fields = (GenericRecord) item;
            var line = new ProjectionData.Line(
                    Codec.getString(fields, "sku"), Codec.getLong(fields, "quantity"),
                    Codec.getLong(fields, "unit_price"));
            projectionData.lines.add(line);
            order.goods += line.quantity() * line.unitPrice();
        }
        return order;
    }

    private static void applyTransition(Step step, Order order, GenericRecord decision, GenericRecord outcome) {
        outcome.put("from_state", order.state);
        if (step == Step.ALLOCATE) {
            order.courierId = Codec.getString(decision, "courier_id");
            return;
        }
        order.state = step.to;
        order.version++;
        order.updatedAt = Math.max(order.updatedAt, Codec.getLong(outcome, "at"));
        outcome.put("at", order.updatedAt);
        if (step == Step.SUBMIT) {
            order.createdAt = order.updatedAt;
            order.creationSequence = Codec.getLong(outcome, "sequence");
        }
        if (step == Step.PAY_OK) order.captured = order.getTotal();
    }
}
