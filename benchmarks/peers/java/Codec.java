import java.io.IOException;
import java.io.UncheckedIOException;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.nio.file.Path;
import java.util.Arrays;
import org.apache.avro.Schema;
import org.apache.avro.SchemaNormalization;
import org.apache.avro.generic.GenericData;
import org.apache.avro.generic.GenericDatumReader;
import org.apache.avro.generic.GenericDatumWriter;
import org.apache.avro.generic.GenericRecord;

/** Encodes and decodes one schema in Avro's single-object encoding. Not thread-safe. */
final class Codec {
    private final Schema schema;
    private final byte[] header;
    private final GenericDatumReader<GenericRecord> reader;
    private final GenericDatumWriter<GenericRecord> writer;
    private final BinaryCodec binary = new BinaryCodec();

    Codec(Path file) {
        try {
            schema = new Schema.Parser().parse(file.toFile());
        } catch (IOException error) {
            throw new UncheckedIOException(error);
        }
        header = ByteBuffer.allocate(10).order(ByteOrder.LITTLE_ENDIAN)
                .put((byte) 0xC3).put((byte) 0x01)
                .putLong(SchemaNormalization.parsingFingerprint64(schema))
                .array();
        var model = new GenericData().setFastReaderEnabled(true);
        reader = new GenericDatumReader<>(schema, schema, model);
        writer = new GenericDatumWriter<>(schema, model);
    }

    boolean matches(byte[] value) {
        return value != null && value.length >= header.length
                && Arrays.equals(value, 0, header.length, header, 0, header.length);
    }

    GenericRecord createRecord() {
        return new GenericData.Record(schema);
    }

    GenericRecord decode(byte[] value) {
        return binary.read(value, in -> {
            in.skipFixed(header.length);
            return reader.read(null, in);
        });
    }

    byte[] encode(GenericRecord record) {
        return binary.write(out -> {
            out.writeFixed(header);
            writer.write(record, out);
        });
    }

    /** Converts Avro's Utf8 value to a String, or returns null. */
    static String getString(GenericRecord record, String field) {
        Object value = record.get(field);
        return value == null ? null : value.toString();
    }

    /** Returns the common key prefix of a lane's operations, orders, merchants and couriers. */
    static String buildKeyPrefix(Object tenant, Object lane) {
        return tenant + "\0" + lane + "\0";
    }

    static long getLong(GenericRecord record, String field) {
        return (Long) record.get(field);
    }
}
