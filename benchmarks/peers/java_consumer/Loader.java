import java.sql.Connection;
import java.sql.PreparedStatement;
import java.sql.ResultSet;
import java.sql.SQLException;
import java.util.ArrayList;
import java.util.HashSet;
import java.util.List;
import java.util.Set;

/** Collects a batch's cache misses and loads them with one query. */
final class Loader<T> {
    interface Reader<T> {
        T read(String keyPrefix, ResultSet row) throws SQLException;
    }

    private final PreparedStatement query;
    private final Cache<T> cache;
    private final String kind;
    private final Reader<T> reader;
    private final Set<String> keys = new HashSet<>();
    private final List<String> ids = new ArrayList<>();

    /** The query takes an array of ids, and its rows begin with the tenant, the lane and the id. */
    Loader(Connection database, String sql, Cache<T> cache, String kind, Reader<T> reader) throws SQLException {
        query = database.prepareStatement(sql);
        this.cache = cache;
        this.kind = kind;
        this.reader = reader;
    }

    void request(String keyPrefix, String id) {
        if (id == null) return;
        String key = keyPrefix + kind + id;
        if (!cache.values.containsKey(key) && keys.add(key)) ids.add(id);
    }

    void load() throws SQLException {
        if (ids.isEmpty()) return;
        query.setArray(1, query.getConnection().createArrayOf("text", ids.toArray(String[]::new)));
        try (var row = query.executeQuery()) {
            while (row.next()) {
                String keyPrefix = Codec.buildKeyPrefix(row.getString(1), row.getString(2));
                String key = keyPrefix + kind + row.getString(3);
                // Skip the same id in other lanes: another worker may own it, or the cached value may be
                // newer.
                if (keys.contains(key)) cache.put(key, reader.read(keyPrefix, row));
            }
        }
        keys.clear();
        ids.clear();
    }
}
