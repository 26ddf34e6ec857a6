import java.nio.file.Path;
import java.sql.Connection;
import java.sql.SQLException;
import java.time.Duration;
import java.util.List;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.serialization.ByteArrayDeserializer;

/**
 * Writes one partition's committed outcomes to PostgreSQL. The offset is stored in the transaction that
 * writes the rows, so a crash causes no duplicate rows.
 */
record Sink(String kafka, String namespace, int partition, Path schemaDirectory, boolean isOneRow)
        implements Runnable {
    @Override
    public void run() {
        var bytes = new ByteArrayDeserializer();
        try (var database = Database.connect(namespace);
                var consumer = new KafkaConsumer<>(Tuning.buildSinkConsumerConfig(kafka), bytes, bytes)) {
            consumeOutcomes(consumer, database);
        } catch (SQLException error) {
            throw new IllegalStateException("The sink of partition " + partition + " failed", error);
        }
    }

    private void consumeOutcomes(KafkaConsumer<byte[], byte[]> consumer, Connection database) throws SQLException {
        var outcomes = new Codec(schemaDirectory.resolve("outcome.v1.avsc"));
        var binary = new BinaryCodec();
        Layout layout = isOneRow ? new OneRowLayout(database, partition) : new Layout.Normalized(database);
        var source = new TopicPartition(namespace + ".outcomes", partition);
        var progress = new Progress(database, partition);
        consumer.assign(List.of(source));
        consumer.seek(source, progress.nextOffset);
        int count = 0;
        while (true) {
            for (var record : consumer.poll(Duration.ofMillis(100))) {
                ProjectionData projectionData = binary.read(
                        record.headers().lastHeader(ProjectionData.HEADER).value(), ProjectionData::read);
                layout.addOutcome(outcomes.decode(record.value()), projectionData);
                count++;
            }
            // Commit as soon as the lag is 0, so that batching adds no latency when idle.
            boolean isCaughtUp = consumer.currentLag(source).orElse(0) == 0;
            if (count >= Tuning.MAX_SINK_BATCH_SIZE || (count > 0 && isCaughtUp)) {
                progress.advance(consumer.position(source), count);
                layout.flush();
                database.commit();
                count = 0;
            }
        }
    }
}
