import java.io.IOException;
import java.util.ArrayList;
import java.util.List;
import org.apache.avro.io.Decoder;
import org.apache.avro.io.Encoder;

/**
 * The fields that the tables need and an outcome lacks. The Kafka Streams peer sends them in a record header,
 * which avoids a second topic and a second record per decision.
 */
final class ProjectionData {
    record Line(String sku, long quantity, long unitPrice) {}

    static final String HEADER = "peer";

    long recordedAt, createdAt, updatedAt, orderCreationSequence;
    /** The new state of the merchant or courier, or null if the decision changed neither. */
    Resource resource;
    /** The operation's content digest, or null if the peer's tables do not store it. */
    Long digest;
    final List<Line> lines = new ArrayList<>();

    void write(Encoder out) throws IOException {
        out.writeLong(recordedAt);
        out.writeLong(createdAt);
        out.writeLong(updatedAt);
        out.writeLong(orderCreationSequence);
        out.writeBoolean(digest != null);
        if (digest != null) out.writeLong(digest);
        out.writeBoolean(resource != null);
        if (resource != null) resource.write(out);
        out.writeInt(lines.size());
        for (Line line : lines) {
            out.writeString(line.sku);
            out.writeLong(line.quantity);
            out.writeLong(line.unitPrice);
        }
    }

    static ProjectionData read(Decoder in) throws IOException {
        var projectionData = new ProjectionData();
        projectionData.recordedAt = in.readLong();
        projectionData.createdAt = in.readLong();
        projectionData.updatedAt = in.readLong();
        projectionData.orderCreationSequence = in.readLong();
        if (in.readBoolean()) projectionData.digest = in.readLong();
        if (in.readBoolean()) projectionData.resource = Resource.read(in);
        for (int remaining = in.readInt(); remaining > 0; remaining--) {
            projectionData.lines.add(new Line(in.readString(), in.readLong(), in.readLong()));
        }
        return projectionData;
    }
}
