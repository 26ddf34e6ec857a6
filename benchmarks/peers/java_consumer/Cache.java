import java.util.HashMap;

/** An in-memory store. */
final class Cache<T> implements Store<T> {
    final HashMap<String, T> values = new HashMap<>();

    @Override
    public T get(String key) {
        return values.get(key);
    }

    @Override
    public void put(String key, T value) {
        values.put(key, value);
    }
}
