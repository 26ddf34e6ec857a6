import java.sql.Connection;
import java.sql.SQLException;
import java.util.List;
import org.apache.avro.generic.GenericRecord;

/**
 * Writes one partition's rows of Orderlane's own tables, as Orderlane does: COPY for new rows, and at most one
 * update of each other row per transaction.
 */
final class OneRowLayout implements Layout {
    private static final int SEQUENCE_BITS = 48;

    private final FactRows facts;
    private final OrderRows orders;
    private final ResourceRows resources;
    private final BalanceRows balances;

    OneRowLayout(Connection database, int partition) throws SQLException {
        try (var statement = database.createStatement()) {
            // Orderlane uses the same settings, which leave the planner one index lookup per updated row.
            statement.execute("SET enable_hashjoin = off; SET enable_mergejoin = off");
        }
        facts = new FactRows(database, (short) partition);
        orders = new OrderRows(database, (short) partition);
        resources = new ResourceRows(database, (short) partition);
        balances = new BalanceRows(database, (short) partition);
    }

    /** Returns the key of the order or resource that the outcome {@code creationSequence} created. */
    static long buildRowKey(short partition, long creationSequence) {
        return (long) partition << SEQUENCE_BITS | creationSequence;
    }

    @Override
    public void addOutcome(GenericRecord outcome, ProjectionData projectionData) {
        if (!Projection.hasFact(outcome)) return;
        boolean isApplied = Codec.getString(outcome, "status").equals("applied");
        Step step = isApplied ? Step.BY_ACTION.get(Codec.getString(outcome, "action")) : null;
        if (projectionData.resource != null) resources.add(step, outcome, projectionData.resource);
        if (step == null) {
            facts.addWithoutEvent(outcome, projectionData);
            return;
        }
        List<Transfer> transfers = Transfer.listForStep(step, outcome);
        facts.addStep(step, outcome, projectionData, transfers);
        orders.add(step, outcome, projectionData);
        for (Transfer transfer : transfers) balances.add(outcome, transfer);
    }

    @Override
    public void flush() throws SQLException {
        facts.flush();
        orders.flush();
        resources.flush();
        balances.flush();
    }
}
