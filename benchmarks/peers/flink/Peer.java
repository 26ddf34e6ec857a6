import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.sql.SQLException;
import java.util.Comparator;
import java.util.LinkedHashMap;
import java.util.Map;
import java.util.Optional;
import java.util.stream.IntStream;
import org.apache.flink.api.common.eventtime.WatermarkStrategy;
import org.apache.flink.api.common.typeinfo.Types;
import org.apache.flink.connector.base.DeliveryGuarantee;
import org.apache.flink.connector.kafka.sink.KafkaSink;
import org.apache.flink.connector.kafka.source.KafkaSource;
import org.apache.flink.runtime.state.KeyGroupRangeAssignment;
import org.apache.flink.streaming.api.environment.StreamExecutionEnvironment;
import org.apache.kafka.clients.producer.ProducerRecord;

/**
 * The Flink peer, on a MiniCluster in this JVM. {@link DecisionOperator} produces outcomes and rows.
 *
 * <p>Outcomes are committed to Kafka when a checkpoint completes. Each table has an at-least-once JDBC sink with
 * an idempotent statement, so its final rows are exactly-once. The tables share no transaction, and rows are
 * visible before their outcomes are.
 */
public final class Peer {
    static final int PARTITIONS = 2, MAX_PARALLELISM = 128;

    public static void main(String[] arguments) throws Exception {
        String kafka = arguments[0];
        String namespace = arguments[1];
        Path checkpointDirectory = Files.createDirectories(Path.of(arguments[2], "checkpoints"));
        String schemaDirectory = arguments[3];
        int checkpointIntervalMs = Integer.parseInt(arguments[4]);

        Thread.setDefaultUncaughtExceptionHandler((thread, error) -> FatalError.halt(error));
        var settings = Tuning.buildClusterConfig(checkpointDirectory, checkpointIntervalMs);
        findLatestCheckpoint(checkpointDirectory)
                .ifPresent(path -> settings.setString("execution.state-recovery.path", path.toUri().toString()));
        var environment = StreamExecutionEnvironment.createLocalEnvironment(settings);
        var tableOutputs = createTableOutputs(namespace);
        int[] keys = IntStream.range(0, PARTITIONS).map(Peer::findKeyForSubtask).toArray();
        var outcomes = environment
                .fromSource(buildSource(kafka, namespace), WatermarkStrategy.noWatermarks(), "decisions")
                .uid("decisions")
                .keyBy(message -> keys[message.partition], Types.INT)
                .transform("decide", Message.TYPE, new DecisionOperator(schemaDirectory, tableOutputs))
                .uid("decide");
        outcomes.sinkTo(buildOutcomeSink(kafka, namespace)).uid("outcomes");
        tableOutputs.forEach((name, table) ->
                outcomes.getSideOutput(table.tag()).sinkTo(table.buildSink(namespace)).name(name).uid(name));
        environment.execute(namespace);
    }

    /** Returns a key that Flink assigns to {@code subtask}. The keys 0 and 1 would hash to the same subtask. */
    private static int findKeyForSubtask(int subtask) {
        return IntStream.iterate(0, key -> key + 1)
                .filter(key -> KeyGroupRangeAssignment.assignKeyToParallelOperator(key, MAX_PARALLELISM, PARTITIONS)
                        == subtask)
                .findFirst()
                .orElseThrow();
    }

    private static Optional<Path> findLatestCheckpoint(Path checkpointDirectory) throws IOException {
        try (var paths = Files.walk(checkpointDirectory)) {
            return paths.filter(path -> path.endsWith("_metadata"))
                    .max(Comparator.comparingLong(path -> path.toFile().lastModified()));
        }
    }

    private static Map<String, TableOutput> createTableOutputs(String namespace) throws SQLException {
        var outputs = new LinkedHashMap<String, TableOutput>();
        try (var database = Database.connect(namespace)) {
            Tables.Opener addOutput = (name, keyColumnCount) -> {
                outputs.put(name, TableOutput.create(database, name, keyColumnCount));
                return null;
            };
            // The constructor calls the opener for each table that the projection writes.
            new Tables(addOutput, false);
            addOutput.open(DecisionOperator.PROGRESS_TABLE, 1);
        }
        return outputs;
    }

    private static KafkaSource<Message> buildSource(String kafka, String namespace) {
        return KafkaSource.<Message>builder()
                .setBootstrapServers(kafka)
                .setTopics(namespace + ".decisions")
                .setDeserializer(new Message.Deserializer())
                .setProperties(Tuning.buildConsumerConfig())
                .build();
    }

    private static KafkaSink<Message> buildOutcomeSink(String kafka, String namespace) {
        String topic = namespace + ".outcomes";
        return KafkaSink.<Message>builder()
                .setBootstrapServers(kafka)
                .setKafkaProducerConfig(Tuning.buildProducerConfig())
                .setDeliveryGuarantee(DeliveryGuarantee.EXACTLY_ONCE)
                .setTransactionalIdPrefix(namespace + ".peer")
                .setRecordSerializer((message, _, _) ->
                        new ProducerRecord<>(topic, message.partition, message.timestamp, message.key, message.value))
                .build();
    }
}
