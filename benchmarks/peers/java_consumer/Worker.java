import java.nio.file.Path;
import java.sql.Connection;
import java.sql.SQLException;
import java.time.Duration;
import java.util.ArrayList;
import java.util.List;
import org.apache.avro.generic.GenericRecord;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.serialization.ByteArrayDeserializer;

/** Applies one partition: each batch's rows, offset and outcomes commit in one transaction. */
final class Worker {
    private final TopicPartition source;
    private final KafkaConsumer<byte[], byte[]> consumer;
    private final Connection database;
    private final Codec decisions, outcomes;
    private final Progress progress;
    private final Tables tables;
    private final State state;
    private final DecisionHandler handler;
    private final Outbox outbox;

    Worker(String kafka, String namespace, int partition, Path schemaDirectory, Table.Factory historyFactory)
            throws SQLException {
        var bytes = new ByteArrayDeserializer();
        source = new TopicPartition(namespace + ".decisions", partition);
        consumer = new KafkaConsumer<>(Tuning.buildConsumerConfig(kafka), bytes, bytes);
        database = Database.connect(namespace);
        decisions = new Codec(schemaDirectory.resolve("decision.v1.avsc"));
        outcomes = new Codec(schemaDirectory.resolve("outcome.v1.avsc"));
        progress = new Progress(database, partition);
        tables = new Tables(database, historyFactory, true);
        state = new State(database);
        handler = new DecisionHandler(outcomes, state.facts, new Rules(state.orders, state.resources));
        outbox = new Outbox(kafka, new TopicPartition(namespace + ".outcomes", partition), database);
    }

    void run() throws SQLException {
        // This worker is the only producer, with one record per decision, so the end offset is a count.
        long publishedCount = consumer.endOffsets(List.of(outbox.target)).get(outbox.target);
        outbox.republish(progress.decisions - publishedCount);
        database.commit();
        consumer.assign(List.of(source));
        consumer.seek(source, progress.nextOffset);
        while (true) {
            var records = pollBatch();
            var entries = processBatch(records);
            progress.advance(consumer.position(source), records.size());
            tables.flush();
            outbox.store(entries);
            database.commit();
            outbox.publish(entries);
            state.evictCompleted();
        }
    }

    /** Polls only while the consumer has lag, so that batching adds no latency when idle. */
    private List<ConsumerRecord<byte[], byte[]>> pollBatch() {
        var records = new ArrayList<ConsumerRecord<byte[], byte[]>>();
        do {
            for (var record : consumer.poll(Duration.ofMillis(100))) {
                // Orderlane's configuration records share the topic.
                if (decisions.matches(record.value())) records.add(record);
            }
        } while (records.isEmpty()
                || (records.size() < Tuning.MAX_BATCH_SIZE && consumer.currentLag(source).orElse(0) > 0));
        return records;
    }

    private List<Outbox.Entry> processBatch(List<ConsumerRecord<byte[], byte[]>> records) throws SQLException {
        List<GenericRecord> batch = records.stream().map(record -> decisions.decode(record.value())).toList();
        state.loadForDecisions(batch);
        var entries = new ArrayList<Outbox.Entry>(batch.size());
        for (int index = 0; index < batch.size(); index++) {
            var record = records.get(index);
            var projectionData = new ProjectionData();
            projectionData.recordedAt = record.timestamp() * 1000;
            long sequence = progress.decisions + index + 1;
            var outcome = handler.handleDecision(
                    batch.get(index), record.partition(), record.offset(), sequence, projectionData);
            new Projection(tables, outcome, projectionData).addRows();
            entries.add(new Outbox.Entry(record.key(), outcomes.encode(outcome)));
        }
        return entries;
    }
}
