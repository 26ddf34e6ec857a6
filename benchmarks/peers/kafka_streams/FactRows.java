import com.fasterxml.jackson.core.io.JsonStringEncoder;
import java.nio.charset.StandardCharsets;
import java.security.MessageDigest;
import java.security.NoSuchAlgorithmException;
import java.sql.Connection;
import java.sql.SQLException;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.Comparator;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.StringJoiner;
import org.apache.avro.generic.GenericRecord;

/** Writes {@code fact_rows}, in which an operation's result, event and effects share one row. */
final class FactRows {
    private record StepRow(long orderSequence, Object[] values) {}

    private static final String COMMON_COLUMNS = """
            operation_key, content, kafka_offset, sequence, recorded_at, at, kafka_partition, generation,
            tenant, lane, operation_id, action, status, courier_id, order_id, details""";
    private static final String STEP_COLUMNS = """
            order_key, order_captured, event_version, version, attempt, merchant_delta, courier_delta,
            from_state, state, postings, posted_merchant, posted_courier, is_capture, is_settlement, posted_at""";
    private static final int LANE_PREFIX_LENGTH = 4, KEY_LENGTH = 16;

    private final short partition;
    private final Table stepRows, otherRows;
    private final List<StepRow> unsortedRows = new ArrayList<>();
    private final MessageDigest sha256;
    private final Map<String, byte[]> laneDigests = new HashMap<>();

    FactRows(Connection database, short partition) throws SQLException {
        this.partition = partition;
        stepRows = new CopyTable(database, "fact_rows (%s, %s)".formatted(COMMON_COLUMNS, STEP_COLUMNS));
        otherRows = new CopyTable(database, "fact_rows (%s, reason)".formatted(COMMON_COLUMNS));
        try {
            sha256 = MessageDigest.getInstance("SHA-256");
        } catch (NoSuchAlgorithmException error) {
            throw new IllegalStateException(error);
        }
    }

    /** Adds the fact of a capacity change or of a decision that was not applied. */
    void addWithoutEvent(GenericRecord outcome, ProjectionData data) {
        String details = data.resource == null ? null : encodeCapacity(outcome, data.resource);
        otherRows.add(buildRow(
                outcome, data, Codec.getString(outcome, "order_id"), details, Codec.getString(outcome, "reason")));
    }

    void addStep(Step step, GenericRecord outcome, ProjectionData data, List<Transfer> transfers) {
        boolean isSubmission = step == Step.SUBMIT, isAllocation = step == Step.ALLOCATE;
        Object captured = outcome.get("captured"), version = outcome.get("version");
        unsortedRows.add(new StepRow(data.orderCreationSequence, buildRow(outcome, data,
                isSubmission ? Codec.getString(outcome, "order_id") : null,
                isSubmission ? encodeSubmission(outcome, data) : null,
                OneRowLayout.buildRowKey(partition, data.orderCreationSequence),
                captured.equals(0L) ? null : captured,
                isAllocation ? null : version, version, isAllocation ? 1 : null,
                getDelta(step, Step.ACCEPT, Step.READY), getDelta(step, Step.ASSIGN, Step.PAYABLE),
                step.from, step.to, encodePostings(transfers),
                findPayee(transfers, "merchant"), findPayee(transfers, "courier"),
                step == Step.PAY_OK ? true : null, step == Step.SETTLE ? true : null,
                transfers.isEmpty() ? null : data.recordedAt)));
    }

    void flush() throws SQLException {
        otherRows.flush();
        // Sorted rows fill the index by order in one pass.
        unsortedRows.sort(Comparator.comparingLong(StepRow::orderSequence));
        for (StepRow row : unsortedRows) stepRows.add(row.values);
        unsortedRows.clear();
        stepRows.flush();
    }

    private Object[] buildRow(
            GenericRecord outcome, ProjectionData data, String orderId, String details, Object... otherValues) {
        String tenant = Codec.getString(outcome, "tenant"), lane = Codec.getString(outcome, "lane");
        String operationId = Codec.getString(outcome, "operation_id");
        Object[] commonValues = {
            computeOperationKey(tenant, lane, operationId), data.digest, outcome.get("offset"),
            outcome.get("sequence"), data.recordedAt, outcome.get("at"), partition, (short) 0,
            tenant, lane, operationId, Codec.getString(outcome, "action"), Codec.getString(outcome, "status"),
            Codec.getString(outcome, "courier_id"), orderId, details,
        };
        return Table.concatenateValues(commonValues, otherValues);
    }

    /** Computes the SQL function {@code operation_key}. */
    private byte[] computeOperationKey(String tenant, String lane, String operationId) {
        byte[] key = Arrays.copyOf(laneDigests.computeIfAbsent(lane, this::computeDigest), KEY_LENGTH);
        byte[] digest = computeDigest(Codec.buildKeyPrefix(tenant, lane) + operationId);
        System.arraycopy(digest, 0, key, LANE_PREFIX_LENGTH, KEY_LENGTH - LANE_PREFIX_LENGTH);
        return key;
    }

    private byte[] computeDigest(String text) {
        return sha256.digest(text.getBytes(StandardCharsets.UTF_8));
    }

    private static Short getDelta(Step step, Step acquiringStep, Step releasingStep) {
        if (step == acquiringStep) return 1;
        if (step == releasingStep) return -1;
        return null;
    }

    private static String findPayee(List<Transfer> transfers, String account) {
        for (Transfer transfer : transfers) {
            if (transfer.to().equals(account)) return transfer.payee();
        }
        return null;
    }

    private static String encodePostings(List<Transfer> transfers) {
        if (transfers.isEmpty()) return null;
        var postings = new StringJoiner(",", "[", "]");
        for (Transfer transfer : transfers) {
            // A stored amount is positive, so a negative transfer swaps its accounts.
            String from = transfer.amount() > 0 ? transfer.from() : transfer.to();
            String to = transfer.amount() > 0 ? transfer.to() : transfer.from();
            postings.add("[\"" + transfer.kind() + "\",\"" + from + "\",\"" + to + "\","
                    + Math.abs(transfer.amount()) + "]");
        }
        return postings.toString();
    }

    private static String encodeCapacity(GenericRecord outcome, Resource resource) {
        var details = new StringJoiner(",", "{", "}");
        addStrings(details, outcome, "merchant_id");
        return details.add("\"capacity\":" + resource.capacity).toString();
    }

    private static String encodeSubmission(GenericRecord outcome, ProjectionData data) {
        var lines = new StringJoiner(",", "\"lines\":[", "]");
        for (ProjectionData.Line line : data.lines) {
            lines.add("{\"sku\":" + quoteString(line.sku()) + ",\"quantity\":" + line.quantity()
                    + ",\"unit_price\":" + line.unitPrice() + "}");
        }
        var details = new StringJoiner(",", "{", "}").add(lines.toString());
        addStrings(details, outcome, "merchant_id", "currency", "customer_id", "payment_ref");
        for (String field : List.of("discount", "delivery_fee", "tip", "service_fee")) {
            long amount = Codec.getLong(outcome, field);
            if (amount != 0) details.add("\"" + field + "\":" + amount);
        }
        return details.toString();
    }

    private static void addStrings(StringJoiner object, GenericRecord outcome, String... fields) {
        for (String field : fields) {
            String value = Codec.getString(outcome, field);
            if (value != null) object.add("\"" + field + "\":" + quoteString(value));
        }
    }

    private static String quoteString(String text) {
        var json = new StringBuilder("\"");
        JsonStringEncoder.getInstance().quoteAsString(text, json);
        return json.append('"').toString();
    }
}
