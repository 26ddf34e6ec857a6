import java.sql.Connection;
import java.sql.DriverManager;
import java.sql.SQLException;
import java.util.Properties;

final class Database {
    static Connection connect(String namespace) throws SQLException {
        var database = DriverManager.getConnection(buildUrl(), buildSettings(namespace));
        database.setAutoCommit(false);
        return database;
    }

    static String buildUrl() {
        return "jdbc:postgresql://%s:%s/%s".formatted(
                System.getenv("PEER_HOST"), System.getenv("PEER_PORT"), System.getenv("PEER_DBNAME"));
    }

    static Properties buildSettings(String namespace) {
        var settings = new Properties();
        settings.put("user", System.getenv("PEER_USER"));
        settings.put("password", System.getenv("PEER_PASSWORD"));
        settings.put("currentSchema", namespace);
        settings.put("reWriteBatchedInserts", "true");
        settings.put("socketTimeout", "120");
        settings.put("options", System.getenv("PEER_OPTIONS"));
        return settings;
    }
}
