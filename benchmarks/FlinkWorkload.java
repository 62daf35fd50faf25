import java.io.*;
import java.nio.file.*;
import java.time.Duration;
import java.util.*;
import org.apache.flink.api.common.eventtime.*;
import org.apache.flink.api.common.functions.AggregateFunction;
import org.apache.flink.api.common.typeinfo.*;
import org.apache.flink.api.java.tuple.Tuple4;
import org.apache.flink.configuration.Configuration;
import org.apache.flink.streaming.api.environment.StreamExecutionEnvironment;
import org.apache.flink.streaming.api.functions.windowing.ProcessWindowFunction;
import org.apache.flink.streaming.api.windowing.assigners.*;
import org.apache.flink.streaming.api.windowing.windows.TimeWindow;
import org.apache.flink.util.Collector;

/**
 * Times one workload on Apache Flink's DataStream API, at parallelism 1, with no checkpoints.
 * The clock runs from the first row to the last result, so starting the cluster and reading the log are free.
 *
 * <p>Usage: FlinkWorkload LOG RESULTS with the settings below as system properties; test_stream_engines.py calls it.
 * It prints the seconds of each round. The first rounds warm the JVM up.
 */
public class FlinkWorkload {
    static final String WINDOW = System.getProperty("window");
    static final long SIZE = Long.getLong("size"), SLIDE = Long.getLong("slide"), DELAY = Long.getLong("delay");
    static final long LATENESS = Long.getLong("lateness");
    static final int PARTITIONS = Integer.getInteger("partitions"), ROUNDS = Integer.getInteger("rounds");
    static final boolean TEXT_KEYS = Boolean.getBoolean("textKeys"), EXTREMES = Boolean.getBoolean("extremes");

    record Result(Object key, long start, double[] totals) {}

    // The job runs inside this JVM, so its operators can reach these directly. An event is (key, time, partition, amount).
    static final List<Tuple4<Object, Long, Integer, Double>> LOG = new ArrayList<>();
    static final List<Result> RESULTS = new ArrayList<>();
    static long started, ended;

    /** The lowest of the partitions' bounded watermarks, sent when it moves: the answer then needs no wall clock. */
    static class Bounded implements WatermarkGenerator<Tuple4<Object, Long, Integer, Double>> {
        final long[] highest = new long[PARTITIONS];
        long lowest = 0;

        public void onEvent(Tuple4<Object, Long, Integer, Double> event, long time, WatermarkOutput out) {
            long before = highest[event.f2];
            if (time <= before) return;
            highest[event.f2] = time;
            if (before > lowest) return;
            lowest = time;
            for (long each : highest) lowest = Math.min(lowest, each);
            if (lowest > before) out.emitWatermark(new Watermark(lowest - DELAY - 1));
        }

        public void onPeriodicEmit(WatermarkOutput out) {}
    }

    /** Count and sum, and with EXTREMES the least and the greatest. */
    static class Totals implements AggregateFunction<Tuple4<Object, Long, Integer, Double>, double[], double[]> {
        public double[] createAccumulator() {
            return EXTREMES ? new double[] {0, 0, Double.MAX_VALUE, -Double.MAX_VALUE} : new double[2];
        }

        public double[] add(Tuple4<Object, Long, Integer, Double> event, double[] totals) {
            double amount = event.f3;
            totals[0]++;
            totals[1] += amount;
            if (EXTREMES) {
                totals[2] = Math.min(totals[2], amount);
                totals[3] = Math.max(totals[3], amount);
            }
            return totals;
        }

        public double[] merge(double[] totals, double[] other) {
            totals[0] += other[0];
            totals[1] += other[1];
            if (EXTREMES) {
                totals[2] = Math.min(totals[2], other[2]);
                totals[3] = Math.max(totals[3], other[3]);
            }
            return totals;
        }

        public double[] getResult(double[] totals) {
            return totals.clone();
        }
    }

    static class Keep extends ProcessWindowFunction<double[], Long, Object, TimeWindow> {
        public void process(Object key, Context context, Iterable<double[]> totals, Collector<Long> out) {
            RESULTS.add(new Result(key, context.window().getStart(), totals.iterator().next()));
            ended = System.nanoTime();
        }
    }

    static WindowAssigner<Object, TimeWindow> assigner() {
        return switch (WINDOW) {
            case "tumbling" -> TumblingEventTimeWindows.of(Duration.ofMillis(SIZE));
            case "sliding" -> SlidingEventTimeWindows.of(Duration.ofMillis(SIZE), Duration.ofMillis(SLIDE));
            case "session" -> EventTimeSessionWindows.withGap(Duration.ofMillis(SIZE));
            default -> throw new IllegalArgumentException(WINDOW);
        };
    }

    @SuppressWarnings("unchecked")
    static void run() throws Exception {
        Configuration settings = Configuration.fromMap(Map.of(
                "rest.bind-address", "127.0.0.1",
                "jobmanager.bind-host", "127.0.0.1",
                "taskmanager.bind-host", "127.0.0.1",
                "state.backend.type", System.getProperty("backend"),
                "pipeline.object-reuse", "true",
                "pipeline.generic-types", "false"));
        StreamExecutionEnvironment env = StreamExecutionEnvironment.createLocalEnvironment(1, settings);
        TypeInformation<Object> key = (TypeInformation<Object>) (TypeInformation<?>) (TEXT_KEYS ? Types.STRING : Types.LONG);
        TypeInformation<Tuple4<Object, Long, Integer, Double>> event = Types.TUPLE(key, Types.LONG, Types.INT, Types.DOUBLE);
        TypeInformation<double[]> totals = PrimitiveArrayTypeInfo.DOUBLE_PRIMITIVE_ARRAY_TYPE_INFO;
        env.fromSequence(0, LOG.size() - 1)
                .map(row -> {
                    if (row == 0) started = System.nanoTime();
                    return LOG.get(row.intValue());
                }, event)
                .assignTimestampsAndWatermarks(
                        WatermarkStrategy.forGenerator(context -> new Bounded()).withTimestampAssigner((e, old) -> e.f1))
                .keyBy(e -> e.f0, key)
                .window(assigner())
                .allowedLateness(Duration.ofMillis(LATENESS))
                .aggregate(new Totals(), new Keep(), totals, totals, Types.LONG);
        RESULTS.clear();
        env.execute();
    }

    public static void main(String[] args) throws Exception {
        try (BufferedReader lines = Files.newBufferedReader(Path.of(args[0]))) {
            lines.lines().map(line -> line.split(",")).forEach(fields -> LOG.add(Tuple4.of(
                    TEXT_KEYS ? fields[0].intern() : Long.valueOf(fields[0]),
                    Long.valueOf(fields[1]),
                    Integer.valueOf(fields[2]),
                    Double.valueOf(fields[3]))));
        }
        for (int round = 0; round < ROUNDS; round++) {
            System.gc();
            run();
            System.out.println((ended - started) / 1e9);
        }
        try (PrintWriter out = new PrintWriter(args[1])) {
            for (Result result : RESULTS) {
                out.print(result.key() + "," + result.start());
                for (double total : result.totals()) out.print("," + total);
                out.println();
            }
        }
    }
}
