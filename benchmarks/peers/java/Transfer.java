import java.util.ArrayList;
import java.util.List;
import org.apache.avro.generic.GenericRecord;

/** An amount that moves between two accounts. The payer and the payee are null if the account has no party. */
record Transfer(String kind, long amount, String from, String payer, String to, String payee) {
    /** The amounts that a settlement pays. */
    record Shares(long merchant, long courier, long platform) {
        static Shares of(GenericRecord outcome) {
            return new Shares(
                    Codec.getLong(outcome, "goods"),
                    Codec.getLong(outcome, "delivery_fee") + Codec.getLong(outcome, "tip"),
                    Codec.getLong(outcome, "service_fee") - Codec.getLong(outcome, "discount"));
        }
    }

    /** Returns the nonzero transfers of an applied step. */
    static List<Transfer> listForStep(Step step, GenericRecord outcome) {
        long total = Codec.getLong(outcome, "total");
        return switch (step) {
            case SUBMIT -> listNonzero(
                    new Transfer("hold", total, "customer", Codec.getString(outcome, "customer_id"), "hold", null));
            case PAY_OK -> listNonzero(new Transfer("capture", total, "hold", null, "clearing", null));
            case SETTLE -> {
                var shares = Shares.of(outcome);
                yield listNonzero(
                        createSettlement(shares.merchant, "merchant", Codec.getString(outcome, "merchant_id")),
                        createSettlement(shares.courier, "courier", Codec.getString(outcome, "courier_id")),
                        createSettlement(shares.platform, "platform", null));
            }
            default -> List.of();
        };
    }

    private static Transfer createSettlement(long amount, String account, String payee) {
        return new Transfer("settlement", amount, "clearing", null, account, payee);
    }

    private static List<Transfer> listNonzero(Transfer... transfers) {
        var nonzeroTransfers = new ArrayList<Transfer>(transfers.length);
        for (Transfer transfer : transfers) {
            if (transfer.amount != 0) nonzeroTransfers.add(transfer);
        }
        return nonzeroTransfers;
    }
}
