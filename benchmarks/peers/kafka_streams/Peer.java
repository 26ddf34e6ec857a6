import java.nio.file.Path;
import java.time.Duration;
import org.apache.kafka.common.serialization.Serdes;
import org.apache.kafka.streams.KafkaStreams;
import org.apache.kafka.streams.Topology;
import org.apache.kafka.streams.state.Stores;

/**
 * The Kafka Streams peer. {@link DecisionProcessor} produces outcomes, and {@link Sink} stores them.
 *
 * <p>Kafka Streams is exactly-once only within Kafka, so PostgreSQL is written from committed output, as with
 * a Connect sink. An outcome is therefore visible before its rows are.
 */
public final class Peer {
    static final int PARTITIONS = 2;

    public static void main(String[] arguments) throws Exception {
        String kafka = arguments[0];
        String namespace = arguments[1];
        Path stateDirectory = Path.of(arguments[2]);
        Path schemaDirectory = Path.of(arguments[3]);
        int commitIntervalMs = Integer.parseInt(arguments[4]);
        boolean isOneRow = Boolean.parseBoolean(arguments[5]);

        Thread.setDefaultUncaughtExceptionHandler((thread, error) -> FatalError.halt(error));
        var streams = new KafkaStreams(
                buildTopology(namespace, schemaDirectory, isOneRow),
                Tuning.buildStreamsConfig(kafka, namespace, stateDirectory, commitIntervalMs));
        streams.setUncaughtExceptionHandler(error -> {
            FatalError.halt(error);
            return null;
        });
        Runtime.getRuntime().addShutdownHook(new Thread(() -> streams.close(Duration.ofSeconds(5))));
        streams.start();
        for (int partition = 0; partition < PARTITIONS; partition++) {
            new Thread(new Sink(kafka, namespace, partition, schemaDirectory, isOneRow), "sink-" + partition).start();
        }
    }

    private static Topology buildTopology(String namespace, Path schemaDirectory, boolean isOneRow) {
        var bytes = Serdes.ByteArray();
        var text = Serdes.String();
        // Operations and orders grow without bound, so they use RocksDB. The other stores are in memory. An
        // operation is written once, so its store needs no record cache.
        var operations = Stores.keyValueStoreBuilder(
                Stores.persistentKeyValueStore("operations"), text, bytes);
        var orders = Stores.keyValueStoreBuilder(
                Stores.persistentKeyValueStore("orders"), text, bytes).withCachingEnabled();
        var resources = Stores.keyValueStoreBuilder(
                Stores.inMemoryKeyValueStore("resources"), text, bytes).withCachingEnabled();
        var counters = Stores.keyValueStoreBuilder(
                Stores.inMemoryKeyValueStore("counters"), text, Serdes.Long()).withCachingEnabled();
        return new Topology()
                .addSource("in", bytes.deserializer(), bytes.deserializer(), namespace + ".decisions")
                .addProcessor("decide", () -> new DecisionProcessor(schemaDirectory, isOneRow), "in")
                .addStateStore(operations, "decide")
                .addStateStore(orders, "decide")
                .addStateStore(resources, "decide")
                .addStateStore(counters, "decide")
                .addSink("out", namespace + ".outcomes", bytes.serializer(), bytes.serializer(), "decide");
    }
}
