import java.nio.file.Path;

/** The peer on the plain Kafka clients and JDBC. It runs one {@link Worker} per partition. */
public final class Peer {
    private static final int PARTITIONS = 2;

    public static void main(String[] arguments) {
        String kafka = arguments[0];
        String namespace = arguments[1];
        Path schemaDirectory = Path.of(arguments[3]);
        Table.Factory historyFactory = Boolean.parseBoolean(arguments[4]) ? CopyTable::new : BatchTable::new;

        Thread.setDefaultUncaughtExceptionHandler((thread, error) -> FatalError.halt(error));
        for (int partition = 0; partition < PARTITIONS; partition++) {
            int partitionId = partition;
            Thread.ofPlatform().name("worker-" + partitionId).start(() -> {
                try {
                    new Worker(kafka, namespace, partitionId, schemaDirectory, historyFactory).run();
                } catch (Exception error) {
                    FatalError.halt(error);
                }
            });
        }
    }
}
