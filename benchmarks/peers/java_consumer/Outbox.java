import java.sql.Connection;
import java.sql.SQLException;
import java.util.ArrayList;
import java.util.List;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.serialization.ByteArraySerializer;

/** A transactional outbox. Stores all outcomes of a batch in one row, and publishes them to Kafka. */
final class Outbox {
    record Entry(byte[] key, byte[] value) {}

    final TopicPartition target;
    private final KafkaProducer<byte[], byte[]> producer;
    private final Connection database;
    private final Insert upsert;
    private final BinaryCodec binary = new BinaryCodec();

    Outbox(String kafka, TopicPartition target, Connection database) throws SQLException {
        this.target = target;
        this.database = database;
        var bytes = new ByteArraySerializer();
        producer = new KafkaProducer<>(Tuning.buildProducerConfig(kafka), bytes, bytes);
        upsert = new Insert(database, "outbox", 1);
    }

    void store(List<Entry> entries) throws SQLException {
        // The upsert overwrites the previous batch, so wait until Kafka has acknowledged that batch.
        producer.flush();
        upsert.run(List.<Object[]>of(new Object[] {target.partition(), pack(entries)}));
    }

    /** Sends asynchronously, so that publishing overlaps with processing the next batch. */
    void publish(List<Entry> entries) {
        for (Entry entry : entries) {
            var record = new ProducerRecord<>(target.topic(), target.partition(), entry.key, entry.value);
            producer.send(record, (sent, error) -> {
                if (error != null) FatalError.halt(error);
            });
        }
    }

    /** Publishes the last {@code missingCount} stored outcomes, which a crash left unpublished. */
    void republish(long missingCount) throws SQLException {
        if (missingCount <= 0) return;
        try (var query = database.prepareStatement("SELECT outcomes FROM outbox WHERE kafka_partition = ?")) {
            query.setInt(1, target.partition());
            var row = query.executeQuery();
            row.next();
            var entries = unpack(row.getBytes(1));
            publish(entries.subList(entries.size() - (int) missingCount, entries.size()));
        }
    }

    private byte[] pack(List<Entry> entries) {
        return binary.write(out -> {
            out.writeInt(entries.size());
            for (Entry entry : entries) {
                out.writeBytes(entry.key);
                out.writeBytes(entry.value);
            }
        });
    }

    private List<Entry> unpack(byte[] packed) {
        return binary.read(packed, in -> {
            var entries = new ArrayList<Entry>();
            for (int remaining = in.readInt(); remaining > 0; remaining--) {
                entries.add(new Entry(in.readBytes(null).array(), in.readBytes(null).array()));
            }
            return entries;
        });
    }
}
