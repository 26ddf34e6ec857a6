import java.io.IOException;
import org.apache.avro.generic.GenericRecord;
import org.apache.avro.io.Decoder;
import org.apache.avro.io.Encoder;

/** The order state that later decisions and their outcomes depend on. */
final class Order {
    String state, merchantId, currency, courierId, customerId, paymentRef;
    int version;
    boolean historical;
    long goods, discount, deliveryFee, tip, serviceFee, captured, createdAt, updatedAt;
    /** The sequence of the outcome that created the order. */
    long creationSequence;

    static Order of(GenericRecord details) {
        var order = new Order();
        order.merchantId = Codec.getString(details, "merchant_id");
        order.currency = Codec.getString(details, "currency");
        order.customerId = Codec.getString(details, "customer_id");
        order.paymentRef = Codec.getString(details, "payment_ref");
        order.historical = (Boolean) details.get("historical");
        order.discount = Codec.getLong(details, "discount");
        order.deliveryFee = Codec.getLong(details, "delivery_fee");
        order.tip = Codec.getLong(details, "tip");
        order.serviceFee = Codec.getLong(details, "service_fee");
        return order;
    }

    long getTotal() {
        return goods - discount + deliveryFee + tip + serviceFee;
    }

    void copyToOutcome(GenericRecord outcome) {
        outcome.put("state", state);
        outcome.put("version", version);
        outcome.put("merchant_id", merchantId);
        outcome.put("currency", currency);
        outcome.put("courier_id", courierId);
        outcome.put("customer_id", customerId);
        outcome.put("payment_ref", paymentRef);
        outcome.put("historical", historical);
        outcome.put("goods", goods);
        outcome.put("discount", discount);
        outcome.put("delivery_fee", deliveryFee);
        outcome.put("tip", tip);
        outcome.put("service_fee", serviceFee);
        outcome.put("total", getTotal());
        outcome.put("captured", captured);
        outcome.put("refunded", 0L);
    }

    void write(Encoder out) throws IOException {
        out.writeString(state);
        out.writeString(merchantId);
        out.writeString(currency);
        BinaryCodec.writeOptional(out, courierId);
        BinaryCodec.writeOptional(out, customerId);
        BinaryCodec.writeOptional(out, paymentRef);
        out.writeInt(version);
        out.writeBoolean(historical);
        out.writeLong(goods);
        out.writeLong(discount);
        out.writeLong(deliveryFee);
        out.writeLong(tip);
        out.writeLong(serviceFee);
        out.writeLong(captured);
        out.writeLong(createdAt);
        out.writeLong(updatedAt);
        out.writeLong(creationSequence);
    }

    static Order read(Decoder in) throws IOException {
        var order = new Order();
        order.state = in.readString();
        order.merchantId = in.readString();
        order.currency = in.readString();
        order.courierId = BinaryCodec.readOptional(in);
        order.customerId = BinaryCodec.readOptional(in);
        order.paymentRef = BinaryCodec.readOptional(in);
        order.version = in.readInt();
        order.historical = in.readBoolean();
        order.goods = in.readLong();
        order.discount = in.readLong();
        order.deliveryFee = in.readLong();
        order.tip = in.readLong();
        order.serviceFee = in.readLong();
        order.captured = in.readLong();
        order.createdAt = in.readLong();
        order.updatedAt = in.readLong();
        order.creationSequence = in.readLong();
        return order;
    }
}
