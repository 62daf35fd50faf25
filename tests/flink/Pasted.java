import java.io.Serializable;
import java.nio.file.*;
import java.time.Duration;
import java.util.*;
import java.util.concurrent.ConcurrentLinkedQueue;
import java.util.regex.*;
import org.apache.flink.api.common.eventtime.*;
import org.apache.flink.api.common.typeinfo.*;
import org.apache.flink.configuration.*;
import org.apache.flink.metrics.MetricGroup;
import org.apache.flink.metrics.groups.UnregisteredMetricsGroup;
import org.apache.flink.shaded.jackson2.com.fasterxml.jackson.databind.ObjectMapper;
import org.apache.flink.streaming.api.datastream.DataStream;
import org.apache.flink.streaming.api.environment.StreamExecutionEnvironment;
import org.apache.flink.streaming.api.operators.*;
import org.apache.flink.streaming.api.windowing.assigners.TumblingEventTimeWindows;
import org.apache.flink.streaming.runtime.streamrecord.StreamRecord;
import org.apache.flink.table.api.bridge.java.StreamTableEnvironment;
import org.apache.flink.table.connector.*;
import org.apache.flink.table.connector.source.*;
import org.apache.flink.table.connector.source.abilities.SupportsWatermarkPushDown;
import org.apache.flink.table.data.*;
import org.apache.flink.table.factories.DynamicTableSourceFactory;
import org.apache.flink.table.types.DataType;
import org.apache.flink.types.Row;
import org.apache.flink.util.OutputTag;
import org.apache.flink.util.clock.*;

/**
 * Runs the text that tune gives for Flink and Flink SQL. Only the clock is ours: it follows the arrival column.
 * Usage: Pasted IN OUT. test_pasted_advice.py puts the DataStream line into this file, writes IN and reads OUT.
 */
public class Pasted {
    public static class Event implements Serializable {
        public long id, ts, arrival, partition, amount;
    }

    public static class Input {
        public List<Event> events;
        public List<String> sql, queries;
    }

    // The jobs run inside this JVM, so their operators can reach these directly.
    static Input input;
    static final Queue<Long> LATE = new ConcurrentLinkedQueue<>();

    static WatermarkStrategy<Event> pasted() {
        return
                PASTED_STRATEGY;
    }

    interface Converter<T> extends java.util.function.Function<Event, T>, Serializable {}

    /** Acts as a source reader with a split for each partition, whose timer publishes the watermark. */
    static class Reader<T> extends AbstractStreamOperator<T> implements OneInputStreamOperator<Integer, T> {
        final WatermarkStrategy<T> strategy;
        final Converter<T> converter;
        final long period;

        Reader(WatermarkStrategy<T> strategy, Converter<T> converter, ReadableConfig config) {
            this.strategy = strategy;
            this.converter = converter;
            this.period = config.get(PipelineOptions.AUTO_WATERMARK_INTERVAL).toMillis();
        }

        public void processElement(StreamRecord<Integer> start) {
            ManualClock clock = new ManualClock(1);
            WatermarkGeneratorSupplier.Context context = new WatermarkGeneratorSupplier.Context() {
                public MetricGroup getMetricGroup() {
                    return new UnregisteredMetricsGroup();
                }

                public RelativeClock getInputActivityClock() {
                    return clock;
                }
            };
            WatermarkOutputMultiplexer splits = new WatermarkOutputMultiplexer(new WatermarkOutput() {
                public void emitWatermark(Watermark mark) {
                    output.emitWatermark(new org.apache.flink.streaming.api.watermark.Watermark(mark.getTimestamp()));
                }

                public void markIdle() {}

                public void markActive() {}
            });
            Map<String, WatermarkGenerator<T>> generators = new TreeMap<>();
            for (Event event : input.events) {
                generators.computeIfAbsent("" + event.partition, name -> {
                    splits.registerNewOutput(name);
                    return strategy.createWatermarkGenerator(context);
                });
            }
            TimestampAssigner<T> assigner = strategy.createTimestampAssigner(UnregisteredMetricsGroup::new);
            long timer = input.events.get(0).arrival / period * period + period;
            for (Event event : input.events) {
                for (; timer <= event.arrival; timer += period) {
                    clock.advanceTime(Duration.ofMillis(period));
                    generators.forEach((name, each) -> each.onPeriodicEmit(splits.getDeferredOutput(name)));
                    splits.onPeriodicEmit();
                }
                T row = converter.apply(event);
                long time = assigner.extractTimestamp(row, TimestampAssigner.NO_TIMESTAMP);
                output.collect(new StreamRecord<>(row, time));
                generators.get("" + event.partition).onEvent(row, time, splits.getDeferredOutput("" + event.partition));
            }
        }
    }

    /** The planner gives this source the strategy that it makes of WATERMARK FOR and the idle timeout, as it does Kafka. */
    static class Source implements ScanTableSource, SupportsWatermarkPushDown {
        DataType type;
        ReadableConfig config;
        WatermarkStrategy<RowData> strategy;

        public void applyWatermark(WatermarkStrategy<RowData> strategy) {
            this.strategy = strategy;
        }

        public ChangelogMode getChangelogMode() {
            return ChangelogMode.insertOnly();
        }

        public ScanRuntimeProvider getScanRuntimeProvider(ScanContext context) {
            TypeInformation<RowData> rows = context.createTypeInformation(type);
            return new DataStreamScanProvider() {
                public DataStream<RowData> produceDataStream(ProviderContext unused, StreamExecutionEnvironment env) {
                    return env.fromData(0).transform("reader", rows, new Reader<>(strategy, asRow(), config));
                }

                public boolean isBounded() {
                    return false;
                }
            };
        }

        static Converter<RowData> asRow() {
            return event -> GenericRowData.of(event.id, TimestampData.fromEpochMillis(event.ts), event.amount);
        }

        public DynamicTableSource copy() {
            Source copy = new Source();
            copy.type = type;
            copy.config = config;
            copy.strategy = strategy;
            return copy;
        }

        public String asSummaryString() {
            return "replay";
        }
    }

    public static class Factory implements DynamicTableSourceFactory {
        public DynamicTableSource createDynamicTableSource(Context context) {
            Source source = new Source();
            source.type = context.getPhysicalRowDataType();
            source.config = context.getConfiguration();
            return source;
        }

        public String factoryIdentifier() {
            return "replay";
        }

        public Set<ConfigOption<?>> requiredOptions() {
            return Set.of();
        }

        public Set<ConfigOption<?>> optionalOptions() {
            return Set.of();
        }
    }

    static StreamExecutionEnvironment environment() {
        return StreamExecutionEnvironment.createLocalEnvironment(1, Configuration.fromMap(Map.of(
                "rest.address", "127.0.0.1",
                "rest.bind-address", "127.0.0.1",
                "jobmanager.bind-host", "127.0.0.1",
                "taskmanager.host", "127.0.0.1",
                "taskmanager.bind-host", "127.0.0.1")));
    }

    static List<Long> lateInDataStream() throws Exception {
        StreamExecutionEnvironment env = environment();
        TypeInformation<Event> events = TypeInformation.of(Event.class);
        OutputTag<Event> late = new OutputTag<>("late", events);
        env.fromData(0)
                .transform("reader", events, new Reader<>(pasted(), event -> event, env.getConfiguration()))
                .windowAll(TumblingEventTimeWindows.of(Duration.ofMinutes(1)))
                .sideOutputLateData(late)
                .sum("amount")
                .getSideOutput(late)
                .map(event -> LATE.add(event.id), Types.BOOLEAN);
        env.execute();
        return new ArrayList<>(LATE);
    }

    /** SQL drops late rows in silence, so the query lists the rows that its windows have. */
    static List<String> answerInSql(String pasted, String query) throws Exception {
        StreamTableEnvironment tables = StreamTableEnvironment.create(environment());
        StringBuilder columns = new StringBuilder("id BIGINT, ts TIMESTAMP(3), amount BIGINT,\n");
        for (String line : pasted.split("\n")) {
            // Only Flink's SQL client runs SET statements.
            Matcher set = Pattern.compile("SET '(.*)' = '(.*)';").matcher(line);
            if (set.matches()) tables.getConfig().set(set.group(1), set.group(2));
            else columns.append(line).append("\n");
        }
        tables.executeSql("CREATE TABLE events (" + columns + ") WITH ('connector' = 'replay')");
        List<String> values = new ArrayList<>();
        for (Iterator<Row> rows = tables.executeSql(query).collect(); rows.hasNext(); ) {
            Row row = rows.next();
            for (int field = 0; field < row.getArity(); field++) values.add("" + row.getField(field));
        }
        return values;
    }

    public static void main(String[] args) throws Exception {
        ObjectMapper json = new ObjectMapper();
        input = json.readValue(Path.of(args[0]).toFile(), Input.class);
        List<Object> answers = new ArrayList<>(List.of(lateInDataStream()));
        for (int at = 0; at < input.sql.size(); at++) answers.add(answerInSql(input.sql.get(at), input.queries.get(at)));
        json.writeValue(Path.of(args[1]).toFile(), answers);
        System.exit(0);
    }
}
