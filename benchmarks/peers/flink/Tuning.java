import java.nio.file.Path;
import java.util.List;
import java.util.Properties;
import org.apache.flink.configuration.Configuration;
import org.apache.flink.connector.jdbc.JdbcExecutionOptions;

/** The settings that affect throughput or durability. The JVM options are in jvm.py. */
final class Tuning {
    static Configuration buildClusterConfig(Path checkpointDirectory, int checkpointIntervalMs) {
        var settings = new Configuration();
        for (String name : List.of("rest.bind-address", "rest.address", "jobmanager.bind-host",
                "jobmanager.rpc.address", "taskmanager.bind-host", "taskmanager.host")) {
            settings.setString(name, "127.0.0.1");
        }
        settings.setString("parallelism.default", String.valueOf(Peer.PARTITIONS));
        settings.setString("pipeline.max-parallelism", String.valueOf(Peer.MAX_PARALLELISM));
        settings.setString("pipeline.object-reuse", "true");
        // Fails the job if a type would fall back to Kryo, which is slow.
        settings.setString("pipeline.generic-types", "false");
        settings.setString("restart-strategy.type", "none");
        settings.setString("execution.checkpointing.mode", "EXACTLY_ONCE");
        settings.setString("execution.checkpointing.interval", checkpointIntervalMs + " ms");
        // A slow checkpoint must not be followed immediately by the next one.
        settings.setString("execution.checkpointing.min-pause", checkpointIntervalMs / 2 + " ms");
        settings.setString("execution.checkpointing.dir", checkpointDirectory.toUri().toString());
        settings.setString("execution.checkpointing.externalized-checkpoint-retention", "RETAIN_ON_CANCELLATION");
        // Flink's documentation recommends this backend for speed if the state fits in the heap.
        settings.setString("state.backend.type", "hashmap");
        return settings;
    }

    static Properties buildConsumerConfig() {
        var settings = new Properties();
        settings.put("isolation.level", "read_committed");
        settings.put("max.poll.records", "5000");
        settings.put("max.partition.fetch.bytes", String.valueOf(4 << 20));
        return settings;
    }

    static Properties buildProducerConfig() {
        var settings = new Properties();
        settings.put("acks", "all");
        settings.put("batch.size", String.valueOf(256 << 10));
        settings.put("linger.ms", "100");
        settings.put("compression.type", "lz4");
        // Flink's default of one hour exceeds the broker's maximum of 15 minutes.
        settings.put("transaction.timeout.ms", "600000");
        return settings;
    }

    /** The sink flushes at each checkpoint, so it needs no flush timer. */
    static JdbcExecutionOptions buildJdbcOptions() {
        return JdbcExecutionOptions.builder().withBatchSize(10_000).withBatchIntervalMs(0).build();
    }
}
