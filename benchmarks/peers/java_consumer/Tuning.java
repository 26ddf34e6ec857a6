import java.util.Properties;

/** The settings that affect throughput or durability. The JVM options are in jvm.py. */
final class Tuning {
    /** The decision count at which a batch is closed. A larger batch merges more row updates. */
    static final int MAX_BATCH_SIZE = 50_000;

    static Properties buildConsumerConfig(String kafka) {
        var settings = new Properties();
        settings.put("bootstrap.servers", kafka);
        settings.put("isolation.level", "read_committed");
        settings.put("auto.offset.reset", "none");
        settings.put("max.poll.records", MAX_BATCH_SIZE / 10);
        settings.put("max.partition.fetch.bytes", 8 << 20);
        return settings;
    }

    static Properties buildProducerConfig(String kafka) {
        var settings = new Properties();
        settings.put("bootstrap.servers", kafka);
        settings.put("acks", "all");
        settings.put("enable.idempotence", true);
        settings.put("batch.size", 512 << 10);
        settings.put("linger.ms", 20);
        settings.put("compression.type", "lz4");
        return settings;
    }
}
