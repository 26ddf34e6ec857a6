final class FatalError {
    /** Terminates the process, since a failed thread would otherwise stall the benchmark. */
    static void halt(Throwable error) {
        error.printStackTrace();
        Runtime.getRuntime().halt(1);
    }
}
