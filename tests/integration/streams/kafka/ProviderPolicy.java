import java.util.Map;
import org.apache.kafka.common.errors.PolicyViolationException;
import org.apache.kafka.server.policy.CreateTopicPolicy;

/** Restricts topic settings as a managed service does. The topic's name enables further rules. */
public class ProviderPolicy implements CreateTopicPolicy {
    private static final long MIN_SEGMENT_BYTES = 50 * 1024 * 1024;

    @Override
    public void validate(RequestMetadata request) {
        var config = request.configs();
        var segmentBytes = config.get("segment.bytes");
        if (segmentBytes != null && Long.parseLong(segmentBytes) < MIN_SEGMENT_BYTES) {
            throw new PolicyViolationException("segment size is below 50 MiB");
        }
        if (request.topic().contains("-strict.")) {
            for (var name : new String[] {"compression.type", "flush.messages", "segment.bytes"}) {
                if (config.containsKey(name)) {
                    throw new PolicyViolationException("a setting is read-only");
                }
            }
        }
        if (request.topic().contains("-finite.") && "-1".equals(config.get("retention.ms"))) {
            throw new PolicyViolationException("infinite retention is not in your plan");
        }
    }

    @Override
    public void configure(Map<String, ?> configs) {}

    @Override
    public void close() {}
}
