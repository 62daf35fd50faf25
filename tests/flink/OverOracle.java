import java.io.*;
import java.nio.file.*;
import java.time.*;
import java.util.*;
import org.apache.flink.api.common.eventtime.*;
import org.apache.flink.api.common.typeinfo.Types;
import org.apache.flink.configuration.Configuration;
import org.apache.flink.streaming.api.environment.StreamExecutionEnvironment;
import org.apache.flink.streaming.api.functions.sink.v2.DiscardingSink;
import org.apache.flink.table.api.DataTypes;
import org.apache.flink.table.api.Schema;
import org.apache.flink.table.api.bridge.java.StreamTableEnvironment;
import org.apache.flink.types.Row;

/**
 * Runs queries with OVER through Flink SQL, on a table named log whose watermark is `ts - delay` after every row.
 *
 * <p>Usage: OverOracle LOG OUT [DELAY QUERY]..., as over_oracle.py calls it. LOG has a line `ts,k,v` for each row, and
 * OUT gets a JSON list for each result, which begins with the number of its query.
 */
public class OverOracle {
    // The job runs inside this JVM, so its operators can reach these directly.
    static final List<Row> ROWS = new ArrayList<>(), RESULTS = new ArrayList<>();

    /** Flink's own generators emit on a timer, which would make the late rows differ from run to run. */
    record AfterEveryRow(long delay) implements WatermarkGenerator<Row> {
        public void onEvent(Row row, long time, WatermarkOutput output) {
            output.emitWatermark(new Watermark(time - delay));
        }

        public void onPeriodicEmit(WatermarkOutput output) {}
    }

    static void run(long delay, String query) throws Exception {
        var env = StreamExecutionEnvironment.createLocalEnvironment(1, Configuration.fromMap(Map.of(
                "rest.bind-address", "127.0.0.1", "jobmanager.bind-host", "127.0.0.1", "taskmanager.bind-host", "127.0.0.1")));
        var sql = StreamTableEnvironment.create(env);
        sql.getConfig().setLocalTimeZone(ZoneId.of("UTC"));
        var rows = env.fromSequence(0, ROWS.size() - 1)
                .map(number -> ROWS.get(number.intValue()))
                .returns(Types.ROW_NAMED(new String[] {"id", "millis", "k", "v"}, Types.LONG, Types.LONG, Types.LONG, Types.LONG))
                .assignTimestampsAndWatermarks(WatermarkStrategy.<Row>forGenerator(context -> new AfterEveryRow(delay))
                        .withTimestampAssigner((row, earlier) -> (long) row.getField(1)));
        sql.createTemporaryView("log", rows, Schema.newBuilder()
                .columnByMetadata("ts", DataTypes.TIMESTAMP_LTZ(3), "rowtime").watermark("ts", "SOURCE_WATERMARK()").build());
        sql.toDataStream(sql.sqlQuery(query)).filter(row -> !RESULTS.add(Row.copy(row))).sinkTo(new DiscardingSink<>());
        env.execute();
    }

    public static void main(String[] arguments) throws Exception {
        for (String line : Files.readAllLines(Path.of(arguments[0]))) {
            Row row = Row.of((long) ROWS.size(), null, null, null);
            String[] cells = line.split(",");
            for (int at = 0; at < 3; at++) row.setField(at + 1, cells[at].equals("null") ? null : Long.valueOf(cells[at]));
            ROWS.add(row);
        }
        try (PrintWriter out = new PrintWriter(Files.newBufferedWriter(Path.of(arguments[1])))) {
            for (int at = 2; at < arguments.length; at += 2) {
                RESULTS.clear();
                run(Long.parseLong(arguments[at]), arguments[at + 1]);
                for (Row row : RESULTS) {
                    StringJoiner line = new StringJoiner(",", "[", "]").add("" + (at / 2 - 1));
                    for (int field = 0; field < row.getArity(); field++) line.add("" + row.getField(field));
                    out.println(line);
                }
            }
        }
    }
}
