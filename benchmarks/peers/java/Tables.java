import java.sql.Connection;
import java.sql.SQLException;
import java.util.List;

/** Holds a row buffer for each table of tables.sql. */
final class Tables {
    interface Opener {
        /** {@code keyColumnCount} is the number of leading key columns, or 0 for an append-only table. */
        Table open(String name, int keyColumnCount) throws SQLException;
    }

    final Table orders, merchants, couriers, deliveries;
    final Table terms, lines, events, facts, ledger, capacity, settlements;
    /** Whether the peer reads its state back from these tables. */
    final boolean storesState;

    Tables(Connection database, Table.Factory historyFactory, boolean storesState) throws SQLException {
        this((name, keyColumnCount) -> keyColumnCount == 0
                ? historyFactory.open(database, name)
                : new StateTable(keyColumnCount, new Insert(database, name, keyColumnCount)::run), storesState);
    }

    Tables(Opener opener, boolean storesState) throws SQLException {
        this.storesState = storesState;
        orders = opener.open("orders", 3);
        merchants = opener.open("merchants", 3);
        couriers = opener.open("couriers", 3);
        deliveries = opener.open("deliveries", 4);
        terms = storesState ? opener.open("order_terms", 0) : null;
        lines = opener.open("order_lines", 0);
        events = opener.open("order_events", 0);
        facts = opener.open("operation_facts", 0);
        ledger = opener.open("ledger_entries", 0);
        capacity = opener.open("capacity_entries", 0);
        settlements = opener.open("settlements", 0);
    }

    void flush() throws SQLException {
        for (var table : List.of(orders, merchants, couriers, deliveries)) table.flush();
        if (storesState) terms.flush();
        for (var table : List.of(lines, events, facts, ledger, capacity, settlements)) table.flush();
    }
}
