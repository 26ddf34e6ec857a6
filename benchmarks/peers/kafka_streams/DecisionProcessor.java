import java.nio.file.Path;
import java.util.function.Function;
import org.apache.kafka.common.header.internals.RecordHeaders;
import org.apache.kafka.streams.processor.api.Processor;
import org.apache.kafka.streams.processor.api.ProcessorContext;
import org.apache.kafka.streams.processor.api.Record;
import org.apache.kafka.streams.state.KeyValueStore;

/** Runs the {@link DecisionHandler} on Kafka Streams state stores. */
final class DecisionProcessor implements Processor<byte[], byte[], byte[], byte[]> {
    private final Codec decisions;
    private final Codec outcomes;
    private final boolean sendsDigest;
    private final BinaryCodec binary = new BinaryCodec();
    private ProcessorContext<byte[], byte[]> context;
    private KeyValueStore<String, Long> counters;
    private DecisionHandler handler;
    private long sequence;

    DecisionProcessor(Path schemaDirectory, boolean sendsDigest) {
        this.sendsDigest = sendsDigest;
        decisions = new Codec(schemaDirectory.resolve("decision.v1.avsc"));
        outcomes = new Codec(schemaDirectory.resolve("outcome.v1.avsc"));
    }

    @Override
    public void init(ProcessorContext<byte[], byte[]> context) {
        this.context = context;
        counters = context.getStateStore("counters");
        var rules = new Rules(
                openStore("orders", Order::read, order -> order::write),
                openStore("resources", Resource::read, resource -> resource::write));
        handler = new DecisionHandler(outcomes, openStore("operations", Fact::read, fact -> fact::write), rules);
        Long lastSequence = counters.get("sequence");
        sequence = lastSequence == null ? 0 : lastSequence;
    }

    @Override
    public void process(Record<byte[], byte[]> record) {
        // Orderlane's configuration records share the topic.
        if (!decisions.matches(record.value())) return;
        var source = context.recordMetadata().orElseThrow();
        var projectionData = new ProjectionData();
        projectionData.recordedAt = record.timestamp() * 1000;
        var outcome = handler.handleDecision(
                decisions.decode(record.value()), source.partition(), source.offset(), ++sequence, projectionData);
        counters.put("sequence", sequence);
        if (!sendsDigest) projectionData.digest = null;

        var headers = new RecordHeaders().add(ProjectionData.HEADER, binary.write(projectionData::write));
        context.forward(new Record<>(record.key(), outcomes.encode(outcome), record.timestamp(), headers));
    }

    private <T> Store<T> openStore(String name, BinaryCodec.Reader<T> reader, Function<T, BinaryCodec.Writer> writer) {
        KeyValueStore<String, byte[]> bytes = context.getStateStore(name);
        return new EncodedStore<>(bytes::get, bytes::put, reader, writer);
    }
}
