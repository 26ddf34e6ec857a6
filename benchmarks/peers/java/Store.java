/** A key-value store for one kind of state. */
interface Store<T> {
    /** Returns null if {@code key} does not exist. */
    T get(String key);

    void put(String key, T value);
}
