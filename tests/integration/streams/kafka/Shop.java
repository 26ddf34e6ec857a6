import static java.nio.charset.StandardCharsets.UTF_8;

import java.io.File;
import java.nio.ByteBuffer;
import java.time.Duration;
import java.time.Instant;
import java.time.temporal.ChronoUnit;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import org.apache.avro.Schema;
import org.apache.avro.generic.GenericData;
import org.apache.avro.generic.GenericRecord;
import org.apache.avro.generic.GenericRecordBuilder;
import org.apache.avro.message.BinaryMessageDecoder;
import org.apache.avro.message.BinaryMessageEncoder;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.serialization.ByteArrayDeserializer;
import org.apache.kafka.common.serialization.ByteArraySerializer;
import org.apache.kafka.common.serialization.StringDeserializer;
import org.apache.kafka.common.serialization.StringSerializer;

/**
 * A service based only on docs/reference/wire.md, docs/reference/decisions.md and the schema files. In each lane it
 * sends five decisions, and then it prints their outcomes as JSON.
 *
 * <p>Arguments: bootstrap servers, namespace, schema directory, lanes.
 */
public class Shop {
  static Schema decisions, details, line;
  static String topic;
  static int pendingCount;

  public static void main(String[] args) throws Exception {
    decisions = new Schema.Parser().parse(new File(args[2], "decision.v1.avsc"));
    details = getOptionalType(decisions, "details");
    line = getOptionalType(details, "lines").getElementType();
    topic = args[1] + ".decisions";
    Map<String, Object> settings = Map.of("bootstrap.servers", args[0], "acks", "all");
    try (var producer = new KafkaProducer<>(settings, new StringSerializer(), new ByteArraySerializer())) {
      for (String argument : List.of(args).subList(3, args.length)) {
        // The lanes come percent-encoded, so that the locale cannot change them.
        String lane = java.net.URLDecoder.decode(argument, UTF_8);
        sendAvro(producer, buildSubmission(lane));
        sendJson(producer, lane, """
            {"operation_id": "submit", "lane": "%s", "action": "F-SUBMIT", "order_id": "o-1",
             "merchant_id": "m-1", "currency": "EUR", "tip": 150,
             "lines": [{"sku": "soup", "quantity": 2, "unit_price": 650}]}""");
        sendJson(producer, lane, """
            {"operation_id": "accept", "lane": "%s", "action": "F-MERCHANT-ACCEPT", "order_id": "o-1",
             "at": "2024-05-01T14:00:01+02:00"}""");
        sendAvro(producer, createBuilder(lane, "accept", "F-MERCHANT-ACCEPT").build());
        sendAvro(producer, createBuilder(lane, "late", "F-MERCHANT-ACCEPT").set("expected_version", 1L).build());
      }
    }
    printOutcomes(args[0], args[1], new Schema.Parser().parse(new File(args[2], "outcome.v2.avsc")));
  }

  static Schema getOptionalType(Schema record, String optionalField) {
    return record.getField(optionalField).schema().getTypes().get(1);
  }

  static GenericRecordBuilder createBuilder(String lane, String operationId, String action) {
    return new GenericRecordBuilder(decisions)
        .set("operation_id", operationId).set("lane", lane).set("action", action).set("order_id", "o-1");
  }

  static GenericRecord buildSubmission(String lane) {
    var soup = new GenericRecordBuilder(line).set("sku", "soup").set("quantity", 2L).set("unit_price", 650L);
    var orderDetails = new GenericRecordBuilder(details)
        .set("merchant_id", "m-1").set("currency", "EUR").set("tip", 150L).set("lines", List.of(soup.build()));
    return createBuilder(lane, "submit", "F-SUBMIT")
        .set("at", ChronoUnit.MICROS.between(Instant.EPOCH, Instant.parse("2024-05-01T12:00:00.000123Z")))
        .set("metadata", Map.of("from", "java"))
        .set("details", orderDetails.build())
        .build();
  }

  static void sendAvro(KafkaProducer<String, byte[]> producer, GenericRecord decision) throws Exception {
    ByteBuffer encoded = new BinaryMessageEncoder<GenericRecord>(GenericData.get(), decisions).encode(decision);
    byte[] value = new byte[encoded.remaining()];
    encoded.get(value);
    producer.send(new ProducerRecord<>(topic, decision.get("lane").toString(), value)).get();
    pendingCount++;
  }

  static void sendJson(KafkaProducer<String, byte[]> producer, String lane, String template) throws Exception {
    var record = new ProducerRecord<>(topic, lane, template.formatted(lane).getBytes(UTF_8));
    record.headers().add("content-type", "application/json".getBytes(UTF_8));
    producer.send(record).get();
    pendingCount++;
  }

  static void printOutcomes(String servers, String namespace, Schema outcomes) throws Exception {
    var decoder = new BinaryMessageDecoder<GenericRecord>(GenericData.get(), outcomes);
    var lastSequences = new HashMap<Integer, Long>();
    var out = new java.io.PrintStream(System.out, true, UTF_8);
    Map<String, Object> settings = Map.of("bootstrap.servers", servers, "auto.offset.reset", "earliest");
    try (var consumer = new KafkaConsumer<>(settings, new StringDeserializer(), new ByteArrayDeserializer())) {
      consumer.assign(consumer.partitionsFor(namespace + ".outcomes").stream()
          .map(info -> new TopicPartition(info.topic(), info.partition())).toList());
      while (pendingCount > 0) {
        for (var record : consumer.poll(Duration.ofSeconds(1))) {
          GenericRecord outcome = decoder.decode(record.value());
          long sequence = (Long) outcome.get("sequence");
          if (sequence <= lastSequences.getOrDefault(record.partition(), 0L)) continue;
          lastSequences.put(record.partition(), sequence);
          if (outcome.get("status").toString().equals("control")) continue;
          out.printf("{\"key\": \"%s\", \"partition\": %d, \"outcome\": %s}%n", record.key(), record.partition(), outcome);
          pendingCount--;
        }
      }
    }
  }
}
