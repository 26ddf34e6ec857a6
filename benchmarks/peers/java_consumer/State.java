import java.sql.Connection;
import java.sql.ResultSet;
import java.sql.SQLException;
import java.time.Instant;
import java.time.OffsetDateTime;
import java.time.temporal.ChronoUnit;
import java.util.List;
import org.apache.avro.generic.GenericRecord;

/** The rules' state, which is cached in memory and loaded from the tables on a cache miss. */
final class State {
    private static final String FACTS = """
            SELECT tenant, lane, operation_id, digest, status, reason
            FROM operation_facts WHERE operation_id = ANY (?)""";
    private static final String ORDERS = """
            SELECT * FROM orders JOIN order_terms USING (tenant, lane, order_id) WHERE order_id = ANY (?)""";
    private static final String MERCHANTS = """
            SELECT tenant, lane, merchant_id, capacity, reserved, 0 AS committed, occupied
            FROM merchants WHERE merchant_id = ANY (?)""";
    private static final String COURIERS = """
            SELECT tenant, lane, courier_id, capacity, proposed AS reserved, committed, occupied
            FROM couriers WHERE courier_id = ANY (?)""";

    final Cache<Fact> facts = new Cache<>();
    final Cache<Order> orders = new Cache<>();
    final Cache<Resource> resources = new Cache<>();
    private final Loader<Fact> factLoader;
    private final Loader<Order> orderLoader;
    private final Loader<Resource> merchantLoader, courierLoader;

    State(Connection database) throws SQLException {
        factLoader = new Loader<>(database, FACTS, facts, "", State::readFact);
        orderLoader = new Loader<>(database, ORDERS, orders, "", this::readOrder);
        merchantLoader = new Loader<>(database, MERCHANTS, resources, "merchant", State::readResource);
        courierLoader = new Loader<>(database, COURIERS, resources, "courier", State::readResource);
    }

    void loadForDecisions(List<GenericRecord> decisions) throws SQLException {
        for (GenericRecord decision : decisions) {
            String keyPrefix = Codec.buildKeyPrefix(decision.get("tenant"), decision.get("lane"));
            factLoader.request(keyPrefix, Codec.getString(decision, "operation_id"));
            orderLoader.request(keyPrefix, Codec.getString(decision, "order_id"));
            courierLoader.request(keyPrefix, Codec.getString(decision, "courier_id"));
            if (decision.get("details") instanceof GenericRecord details) {
                merchantLoader.request(keyPrefix, Codec.getString(details, "merchant_id"));
            }
        }
        // Load orders before resources, because each loaded order requests its merchant and courier.
        for (var loader : List.of(factLoader, orderLoader, merchantLoader, courierLoader)) loader.load();
    }

    /** Evicts facts and settled orders to bound memory. Call it after the commit. */
    void evictCompleted() {
        facts.values.clear();
        orders.values.values().removeIf(order -> order.state.equals(Step.SETTLE.to));
    }

    private static Fact readFact(String keyPrefix, ResultSet row) throws SQLException {
        return new Fact(row.getLong("digest"), row.getString("status"), row.getString("reason"));
    }

    private Order readOrder(String keyPrefix, ResultSet row) throws SQLException {
        var order = new Order();
        order.state = row.getString("state");
        order.version = row.getInt("version");
        order.merchantId = row.getString("merchant_id");
        order.courierId = row.getString("courier_id");
        order.customerId = row.getString("customer_id");
        order.currency = row.getString("currency");
        order.paymentRef = row.getString("payment_ref");
        order.historical = row.getBoolean("historical");
        order.goods = row.getLong("goods");
        order.discount = row.getLong("discount");
        order.deliveryFee = row.getLong("delivery_fee");
        order.tip = row.getLong("tip");
        order.serviceFee = row.getLong("service_fee");
        order.captured = row.getLong("captured");
        order.createdAt = readMicros(row, "created_at");
        order.updatedAt = readMicros(row, "updated_at");
        merchantLoader.request(keyPrefix, order.merchantId);
        courierLoader.request(keyPrefix, order.courierId);
        return order;
    }

    private static Resource readResource(String keyPrefix, ResultSet row) throws SQLException {
        var resource = new Resource();
        if (row.getObject("capacity") instanceof Long capacity) resource.capacity = capacity;
        for (var slot : Resource.Slot.values()) resource.set(slot, row.getInt(slot.name()));
        return resource;
    }

    private static long readMicros(ResultSet row, String column) throws SQLException {
        return ChronoUnit.MICROS.between(Instant.EPOCH, row.getObject(column, OffsetDateTime.class));
    }
}
