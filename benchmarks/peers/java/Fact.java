import java.io.IOException;
import java.nio.charset.StandardCharsets;
import org.apache.avro.SchemaNormalization;
import org.apache.avro.generic.GenericRecord;
import org.apache.avro.io.Decoder;
import org.apache.avro.io.Encoder;

/** The result of an operation, with a content digest that distinguishes duplicates from conflicts. */
record Fact(long digest, String status, String reason) {
    static long computeDigest(GenericRecord decision) {
        String content = decision.get("action") + "\0" + decision.get("order_id")
                + "\0" + decision.get("expected_version") + "\0" + decision.get("courier_id")
                + "\0" + decision.get("details");
        return SchemaNormalization.fingerprint64(content.getBytes(StandardCharsets.UTF_8));
    }

    void write(Encoder out) throws IOException {
        out.writeLong(digest);
        out.writeString(status);
        BinaryCodec.writeOptional(out, reason);
    }

    static Fact read(Decoder in) throws IOException {
        return new Fact(in.readLong(), in.readString(), BinaryCodec.readOptional(in));
    }
}
