import org.apache.flink.api.common.typeinfo.TypeInformation;
import org.apache.flink.connector.kafka.source.reader.deserializer.KafkaRecordDeserializationSchema;
import org.apache.flink.util.Collector;
import org.apache.kafka.clients.consumer.ConsumerRecord;

/** A Kafka record with an encoded decision or outcome. Flink serializes this class as a POJO, without Kryo. */
public final class Message {
    public int partition;
    public long offset, timestamp;
    public byte[] key, value;

    static final TypeInformation<Message> TYPE = TypeInformation.of(Message.class);

    Message withValue(byte[] newValue) {
        return create(partition, offset, timestamp, key, newValue);
    }

    private static Message create(int partition, long offset, long timestamp, byte[] key, byte[] value) {
        var message = new Message();
        message.partition = partition;
        message.offset = offset;
        message.timestamp = timestamp;
        message.key = key;
        message.value = value;
        return message;
    }

    static final class Deserializer implements KafkaRecordDeserializationSchema<Message> {
        @Override
        public void deserialize(ConsumerRecord<byte[], byte[]> record, Collector<Message> output) {
            output.collect(
                    create(record.partition(), record.offset(), record.timestamp(), record.key(), record.value()));
        }

        @Override
        public TypeInformation<Message> getProducedType() {
            return TYPE;
        }
    }
}
