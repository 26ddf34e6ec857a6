import java.io.IOException;
import org.apache.avro.io.Decoder;
import org.apache.avro.io.Encoder;

/** The capacity and slot usage of a merchant or a courier. */
final class Resource {
    /** A courier's proposals count as RESERVED. */
    enum Slot { RESERVED, COMMITTED, OCCUPIED }

    /** The capacity of a merchant that was never set. */
    static final long UNLIMITED = -1;

    long capacity = UNLIMITED;
    /** The sequence of the outcome that created the resource. */
    long creationSequence;
    private final int[] slots = new int[3];

    int getCount(Slot slot) {
        return slots[slot.ordinal()];
    }

    int getInUseCount() {
        return slots[0] + slots[1] + slots[2];
    }

    boolean isFull() {
        return capacity != UNLIMITED && getInUseCount() >= capacity;
    }

    void set(Slot slot, int count) {
        slots[slot.ordinal()] = count;
    }

    void move(Slot from, Slot to) {
        if (from != null) slots[from.ordinal()]--;
        if (to != null) slots[to.ordinal()]++;
    }

    void write(Encoder out) throws IOException {
        out.writeLong(capacity);
        out.writeLong(creationSequence);
        for (int count : slots) out.writeInt(count);
    }

    static Resource read(Decoder in) throws IOException {
        var resource = new Resource();
        resource.capacity = in.readLong();
        resource.creationSequence = in.readLong();
        for (int slot = 0; slot < resource.slots.length; slot++) resource.slots[slot] = in.readInt();
        return resource;
    }
}
