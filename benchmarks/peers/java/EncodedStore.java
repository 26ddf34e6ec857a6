import java.util.function.Function;

/** Adapts a framework's store of byte arrays to a {@link Store}. Not thread-safe. */
final class EncodedStore<T> implements Store<T> {
    interface Getter {
        byte[] get(String key) throws Exception;
    }

    interface Setter {
        void put(String key, byte[] value) throws Exception;
    }

    private final BinaryCodec binary = new BinaryCodec();
    private final Getter getter;
    private final Setter setter;
    private final BinaryCodec.Reader<T> reader;
    private final Function<T, BinaryCodec.Writer> writer;

    EncodedStore(Getter getter, Setter setter, BinaryCodec.Reader<T> reader, Function<T, BinaryCodec.Writer> writer) {
        this.getter = getter;
        this.setter = setter;
        this.reader = reader;
        this.writer = writer;
    }

    @Override
    public T get(String key) {
        try {
            return binary.read(getter.get(key), reader);
        } catch (Exception error) {
            throw new IllegalStateException("Cannot read key " + key + " from the state store", error);
        }
    }

    @Override
    public void put(String key, T value) {
        try {
            setter.put(key, binary.write(writer.apply(value)));
        } catch (Exception error) {
            throw new IllegalStateException("Cannot write key " + key + " to the state store", error);
        }
    }
}
