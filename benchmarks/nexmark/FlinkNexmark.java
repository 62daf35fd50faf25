import java.io.*;
import java.nio.file.*;
import java.time.*;
import java.util.*;
import java.util.concurrent.atomic.AtomicLong;
import org.apache.flink.api.common.typeinfo.*;
import org.apache.flink.configuration.Configuration;
import org.apache.flink.streaming.api.environment.StreamExecutionEnvironment;
import org.apache.flink.streaming.api.functions.sink.v2.DiscardingSink;
import org.apache.flink.table.api.Schema;
import org.apache.flink.table.api.bridge.java.StreamTableEnvironment;
import org.apache.flink.types.Row;

/**
 * Times queries on Flink SQL, at parallelism 1, with state on the heap and no checkpoints. The clock runs from the first
 * row to the last result, so planning, starting the cluster and reading the tables are free.
 *
 * <p>Usage: FlinkNexmark FOLDER ROUNDS QUERY..., as in_flink.py calls it.
 */
public class FlinkNexmark {
    record Events(String[] names, TypeInformation<?>[] types, List<Row> rows) {}

    // The job runs inside this JVM, so its operators can reach these directly.
    static final Map<String, Events> TABLES = new HashMap<>();
    static final List<Row> RESULTS = new ArrayList<>();
    static final AtomicLong STARTED = new AtomicLong();
    static volatile long ended;

    /** The header has name:type for each column, and times are milliseconds. */
    static Events read(Path file) throws IOException {
        List<String> lines = Files.readAllLines(file);
        String[] header = lines.get(0).replace("\"", "").split(",");
        Events events = new Events(new String[header.length], new TypeInformation<?>[header.length], new ArrayList<>());
        for (int at = 0; at < header.length; at++) {
            events.names[at] = header[at].split(":")[0];
            events.types[at] = header[at].endsWith(":string") ? Types.STRING
                    : header[at].endsWith(":timestamp") ? Types.LOCAL_DATE_TIME : Types.LONG;
        }
        for (String line : lines.subList(1, lines.size())) {
            String[] cells = line.split(",");
            Row row = new Row(cells.length);
            for (int at = 0; at < cells.length; at++) row.setField(at, value(cells[at], events.types[at]));
            events.rows.add(row);
        }
        return events;
    }

    static Object value(String cell, TypeInformation<?> type) {
        if (type == Types.STRING) return cell;
        long number = Long.parseLong(cell);
        return type == Types.LONG ? number : LocalDateTime.ofInstant(Instant.ofEpochMilli(number), ZoneOffset.UTC);
    }

    static void declare(StreamExecutionEnvironment env, StreamTableEnvironment sql, String view, String table, String time) {
        Events events = TABLES.get(table);
        var rows = env.fromSequence(0, events.rows.size() - 1).map(number -> {
            if (number == 0) STARTED.compareAndSet(0, System.nanoTime());
            return TABLES.get(table).rows.get(number.intValue());
        }).returns(Types.ROW_NAMED(events.names, events.types));
        Schema.Builder schema = Schema.newBuilder();
        for (int at = 0; at < events.names.length; at++) {
            TypeInformation<?> type = events.types[at];
            schema.column(events.names[at], type == Types.STRING ? "STRING" : type == Types.LONG ? "BIGINT" : "TIMESTAMP(3)");
        }
        sql.createTemporaryView(view, rows, schema.watermark(time, time + " - INTERVAL '4' SECOND").build());
    }

    static double seconds(String query) throws Exception {
        RESULTS.clear();
        STARTED.set(0);
        var env = StreamExecutionEnvironment.createLocalEnvironment(1, onLoopback());
        env.getConfig().enableObjectReuse();
        var sql = StreamTableEnvironment.create(env);
        sql.getConfig().setLocalTimeZone(ZoneId.of("UTC"));
        for (String table : TABLES.keySet()) declare(env, sql, table, table, "ts");
        declare(env, sql, "bid_seen", "bid", "seen");
        sql.toDataStream(sql.sqlQuery(query)).filter(row -> {
            RESULTS.add(Row.copy(row));
            ended = System.nanoTime();
            return false;
        }).sinkTo(new DiscardingSink<>());
        env.execute();
        return (ended - STARTED.get()) / 1e9;
    }

    static Configuration onLoopback() {
        return Configuration.fromMap(Map.of(
                "rest.bind-address", "127.0.0.1", "jobmanager.bind-host", "127.0.0.1", "taskmanager.bind-host", "127.0.0.1",
                "taskmanager.memory.managed.size", "512m"));
    }

    public static void main(String[] arguments) throws Exception {
        Path folder = Path.of(arguments[0]);
        for (String table : List.of("person", "auction", "bid", "side")) TABLES.put(table, read(folder.resolve(table + ".csv")));
        for (String name : List.of(arguments).subList(2, arguments.length)) {
            String query = Files.readString(folder.resolve(name + ".sql"));
            double best = Double.MAX_VALUE;
            for (int round = 0; round < Integer.parseInt(arguments[1]); round++) best = Math.min(best, seconds(query));
            Files.writeString(folder.resolve(name + ".seconds"), Double.toString(best));
            try (PrintWriter out = new PrintWriter(Files.newBufferedWriter(folder.resolve(name + ".answer")))) {
                for (Row row : RESULTS) {
                    StringJoiner line = new StringJoiner(",");
                    for (int at = 0; at < row.getArity(); at++) {
                        Object cell = row.getField(at);
                        line.add("" + (cell instanceof LocalDateTime time ? time.toInstant(ZoneOffset.UTC).toEpochMilli() : cell));
                    }
                    out.println(line);
                }
            }
        }
    }
}
