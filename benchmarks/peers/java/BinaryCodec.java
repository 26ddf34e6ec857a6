import java.io.ByteArrayOutputStream;
import java.io.IOException;
import java.io.UncheckedIOException;
import org.apache.avro.io.BinaryDecoder;
import org.apache.avro.io.BinaryEncoder;
import org.apache.avro.io.Decoder;
import org.apache.avro.io.DecoderFactory;
import org.apache.avro.io.Encoder;
import org.apache.avro.io.EncoderFactory;

/** Encodes and decodes Avro primitives with reused buffers. Not thread-safe. */
final class BinaryCodec {
    interface Writer {
        void write(Encoder out) throws IOException;
    }

    interface Reader<T> {
        T read(Decoder in) throws IOException;
    }

    private final ByteArrayOutputStream buffer = new ByteArrayOutputStream();
    private final BinaryEncoder encoder = EncoderFactory.get().binaryEncoder(buffer, null);
    private BinaryDecoder decoder;

    byte[] write(Writer writer) {
        try {
            buffer.reset();
            writer.write(encoder);
            encoder.flush();
            return buffer.toByteArray();
        } catch (IOException error) {
            throw new UncheckedIOException(error);
        }
    }

    /** Returns null if {@code bytes} is null, which a store returns for a missing key. */
    <T> T read(byte[] bytes, Reader<T> reader) {
        if (bytes == null) return null;
        try {
            decoder = DecoderFactory.get().binaryDecoder(bytes, decoder);
            return reader.read(decoder);
        } catch (IOException error) {
            throw new UncheckedIOException(error);
        }
    }

    static void writeOptional(Encoder out, String text) throws IOException {
        out.writeBoolean(text != null);
        if (text != null) out.writeString(text);
    }

    static String readOptional(Decoder in) throws IOException {
        return in.readBoolean() ? in.readString() : null;
    }
}
