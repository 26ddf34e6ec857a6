import java.util.Arrays;
import java.util.Map;
import java.util.stream.Collectors;

/**
 * The actions of the standard workload. Other edges of the food lifecycle, refunds and the replacement of a
 * proposal are rejected.
 */
enum Step {
    SUBMIT("F-SUBMIT", null, "submitted"),
    ACCEPT("F-MERCHANT-ACCEPT", "submitted", "accepted", "merchant", null, Resource.Slot.RESERVED),
    PREPARE("F-PREPARE", "accepted", "preparing", "merchant", Resource.Slot.RESERVED, Resource.Slot.OCCUPIED),
    READY("F-READY", "preparing", "ready", "merchant", Resource.Slot.OCCUPIED, null),
    ALLOCATE("ALLOCATE", "ready", "ready", "courier", null, Resource.Slot.RESERVED),
    ASSIGN("F-ASSIGN", "ready", "courier_assigned", "courier", Resource.Slot.RESERVED, Resource.Slot.COMMITTED),
    ARRIVE("F-ARRIVE", "courier_assigned", "partner_arrived"),
    PICKUP("F-PICKUP", "partner_arrived", "picked_up", "courier", Resource.Slot.COMMITTED, Resource.Slot.OCCUPIED),
    DELIVERING("F-DELIVERING", "picked_up", "in_delivery"),
    PAYABLE("F-PAYABLE", "in_delivery", "payable", "courier", Resource.Slot.OCCUPIED, null),
    PAY_OK("F-PAY-OK", "payable", "completed"),
    SETTLE("F-SETTLE", "completed", "settled");

    static final Map<String, Step> BY_ACTION =
            Arrays.stream(values()).collect(Collectors.toMap(step -> step.action, step -> step));

    final String action;
    final String from;
    final String to;
    /** The kind of resource that the step uses, or null. The next fields are the slots that it changes. */
    final String kind;
    final Resource.Slot releasedSlot;
    final Resource.Slot acquiredSlot;

    Step(String action, String from, String to) {
        this(action, from, to, null, null, null);
    }

    Step(String action, String from, String to, String kind, Resource.Slot releasedSlot, Resource.Slot acquiredSlot) {
        this.action = action;
        this.from = from;
        this.to = to;
        this.kind = kind;
        this.releasedSlot = releasedSlot;
        this.acquiredSlot = acquiredSlot;
    }

    /** Returns the order's payment status after this step. */
    String getPaymentStatus() {
        return switch (this) {
            case PAYABLE -> "capture_pending";
            case PAY_OK -> "captured";
            case SETTLE -> "settled";
            default -> "authorized";
        };
    }
}
