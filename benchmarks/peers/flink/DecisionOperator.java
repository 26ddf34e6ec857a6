import java.nio.file.Path;
import java.util.Map;
import java.util.function.Function;
import org.apache.flink.api.common.state.MapState;
import org.apache.flink.api.common.state.MapStateDescriptor;
import org.apache.flink.api.common.state.ValueState;
import org.apache.flink.api.common.state.ValueStateDescriptor;
import org.apache.flink.api.common.typeinfo.PrimitiveArrayTypeInfo;
import org.apache.flink.api.common.typeinfo.Types;
import org.apache.flink.streaming.api.operators.AbstractStreamOperator;
import org.apache.flink.streaming.api.operators.OneInputStreamOperator;
import org.apache.flink.streaming.runtime.streamrecord.StreamRecord;

/**
 * Runs the {@link DecisionHandler} on keyed state. Outcomes go to the main output, and rows to side outputs.
 *
 * <p>The JDBC sink does not merge updates of one row, so this operator merges them until the next checkpoint
 * barrier, as Flink SQL's mini-batch operators do. A process function cannot emit records at a barrier.
 */
final class DecisionOperator extends AbstractStreamOperator<Message>
        implements OneInputStreamOperator<Message, Message> {
    static final String PROGRESS_TABLE = "progress";

    private final String schemaDirectory;
    private final Map<String, TableOutput> tableOutputs;
    private transient Codec decisions, outcomes;
    private transient DecisionHandler handler;
    private transient ValueState<Long> lastSequence;
    private transient Tables tables;
    private transient Table progress;

    DecisionOperator(String schemaDirectory, Map<String, TableOutput> tableOutputs) {
        this.schemaDirectory = schemaDirectory;
        this.tableOutputs = tableOutputs;
    }

    @Override
    public void open() throws Exception {
        decisions = new Codec(Path.of(schemaDirectory, "decision.v1.avsc"));
        outcomes = new Codec(Path.of(schemaDirectory, "outcome.v1.avsc"));
        var rules = new Rules(
                openStore("orders", Order::read, order -> order::write),
                openStore("resources", Resource::read, resource -> resource::write));
        handler = new DecisionHandler(outcomes, openStore("operations", Fact::read, fact -> fact::write), rules);
        lastSequence = getRuntimeContext().getState(new ValueStateDescriptor<>("sequence", Types.LONG));
        tables = new Tables(this::openTable, false);
        progress = openTable(PROGRESS_TABLE, 1);
    }

    @Override
    public void processElement(StreamRecord<Message> element) throws Exception {
        Message source = element.getValue();
        // Orderlane's configuration records share the topic.
        if (!decisions.matches(source.value)) return;
        long sequence = lastSequence.value() instanceof Long previous ? previous + 1 : 1;
        lastSequence.update(sequence);
        var projectionData = new ProjectionData();
        projectionData.recordedAt = source.timestamp * 1000;
        var outcome = handler.handleDecision(
                decisions.decode(source.value), source.partition, source.offset, sequence, projectionData);
        projectionData.digest = null;
        new Projection(tables, outcome, projectionData).addRows();
        progress.add(source.partition, source.offset + 1, sequence);
        output.collect(element.replace(source.withValue(outcomes.encode(outcome))));
    }

    @Override
    public void prepareSnapshotPreBarrier(long checkpointId) throws Exception {
        tables.flush();
        progress.flush();
    }

    private Table openTable(String name, int keyColumnCount) {
        var tag = tableOutputs.get(name).tag();
        Table sideOutput = new Table() {
            @Override
            public void add(Object... row) {
                output.collect(tag, new StreamRecord<>(TableOutput.createRow(row)));
            }

            @Override
            public void flush() {}
        };
        return keyColumnCount == 0 ? sideOutput : new StateTable(keyColumnCount, rows -> rows.forEach(sideOutput::add));
    }

    private <T> Store<T> openStore(String name, BinaryCodec.Reader<T> reader, Function<T, BinaryCodec.Writer> writer) {
        MapState<String, byte[]> bytes = getRuntimeContext().getMapState(
                new MapStateDescriptor<>(name, Types.STRING, PrimitiveArrayTypeInfo.BYTE_PRIMITIVE_ARRAY_TYPE_INFO));
        return new EncodedStore<>(bytes::get, bytes::put, reader, writer);
    }
}
