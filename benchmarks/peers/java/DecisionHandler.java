import org.apache.avro.generic.GenericRecord;

/** Creates the outcome for each decision, and applies each operation id at most once. */
record DecisionHandler(Codec outcomes, Store<Fact> operations, Rules rules) {
    private static final String[] COPIED_FIELDS =
            {"tenant", "lane", "operation_id", "order_id", "action", "metadata"};

    /** Returns the outcome. Reads {@code projectionData.recordedAt} and sets its other fields. */
    GenericRecord handleDecision(GenericRecord decision, int partition, long offset, long sequence,
            ProjectionData projectionData) {
        GenericRecord outcome = outcomes.createRecord();
        for (String field : COPIED_FIELDS) outcome.put(field, decision.get(field));
        outcome.put("partition", partition);
        outcome.put("offset", offset);
        outcome.put("sequence", sequence);
        outcome.put("at", decision.get("at") instanceof Long at ? at : projectionData.recordedAt);
        outcome.put("duplicate", false);
        outcome.put("historical", false);

        Fact fact = applyIdempotently(decision, outcome, projectionData);
        projectionData.digest = fact.digest();
        outcome.put("status", fact.status());
        outcome.put("reason", fact.reason());
        outcome.put("detail", fact.reason() == null ? fact.status() : fact.reason());
        return outcome;
    }

    private Fact applyIdempotently(GenericRecord decision, GenericRecord outcome, ProjectionData projectionData) {
        String keyPrefix = Codec.buildKeyPrefix(decision.get("tenant"), decision.get("lane"));
        String key = keyPrefix + decision.get("operation_id");
        long digest = Fact.computeDigest(decision);
        Fact existingFact = operations.get(key);
        if (existingFact != null) {
            if (existingFact.digest() != digest) return new Fact(digest, "rejected", "operation_conflict");
            outcome.put("duplicate", true);
            return existingFact;
        }
        String rejectionReason = rules.apply(keyPrefix, decision, outcome, projectionData);
        Fact fact = rejectionReason == null ? new Fact(digest, "applied", null)
                : rejectionReason.equals("stale") ? new Fact(digest, "stale", null)
                : new Fact(digest, "rejected", rejectionReason);
        operations.put(key, fact);
        return fact;
    }
}
