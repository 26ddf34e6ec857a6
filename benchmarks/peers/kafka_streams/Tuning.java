import java.nio.file.Path;
import java.util.Map;
import java.util.Properties;
import org.apache.kafka.streams.state.RocksDBConfigSetter;
import org.rocksdb.CompressionType;
import org.rocksdb.Options;

/** The settings that affect throughput or durability. The JVM options are in jvm.py. */
public final class Tuning {
    /** The outcome count at which the sink commits. A larger batch merges more row updates. */
    static final int MAX_SINK_BATCH_SIZE = 50_000;

    static Properties buildStreamsConfig(String kafka, String namespace, Path stateDirectory, int commitIntervalMs) {
        var settings = new Properties();
        settings.put("bootstrap.servers", kafka);
        settings.put("application.id", namespace + ".peer");
        settings.put("state.dir", stateDirectory.toString());
        settings.put("processing.guarantee", "exactly_once_v2");
        settings.put("num.stream.threads", Peer.PARTITIONS);
        settings.put("commit.interval.ms", commitIntervalMs);
        // A thread that waits for records cannot commit.
        settings.put("poll.ms", Math.clamp(commitIntervalMs, 1, 100));
        settings.put("statestore.cache.max.bytes", 128 << 20);
        settings.put("rocksdb.config.setter", RocksDbConfig.class);
        // Static membership restores the partition assignment immediately after a crash.
        settings.put("main.consumer.group.instance.id", "peer");
        settings.put("consumer.max.poll.records", 5000);
        settings.put("consumer.max.partition.fetch.bytes", 4 << 20);
        settings.put("producer.acks", "all");
        settings.put("producer.batch.size", 256 << 10);
        settings.put("producer.compression.type", "lz4");
        // The default of 10 s can abort a healthy transaction on a busy machine.
        settings.put("producer.transaction.timeout.ms", 60_000);
        return settings;
    }

    static Properties buildSinkConsumerConfig(String kafka) {
        var settings = new Properties();
        settings.put("bootstrap.servers", kafka);
        settings.put("isolation.level", "read_committed");
        settings.put("auto.offset.reset", "none");
        settings.put("max.poll.records", MAX_SINK_BATCH_SIZE);
        settings.put("max.partition.fetch.bytes", 8 << 20);
        return settings;
    }

    public static final class RocksDbConfig implements RocksDBConfigSetter {
        @Override
        public void setConfig(String store, Options options, Map<String, Object> settings) {
            options.setWriteBufferSize(64 << 20);
            options.setCompressionType(CompressionType.NO_COMPRESSION);
            // Most lookups are for new operation ids, which a bloom filter resolves without a search.
            options.setMemtablePrefixBloomSizeRatio(0.05);
            options.setMemtableWholeKeyFiltering(true);
        }

        @Override
        public void close(String store, Options options) {}
    }
}
