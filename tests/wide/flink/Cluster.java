import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.io.PrintStream;
import java.io.PrintWriter;
import java.io.StringWriter;
import java.nio.charset.StandardCharsets;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.CopyOnWriteArrayList;
import org.apache.flink.api.common.JobID;
import org.apache.flink.api.common.JobStatus;
import org.apache.flink.api.common.eventtime.WatermarkStrategy;
import org.apache.flink.api.common.state.ListState;
import org.apache.flink.api.common.state.ListStateDescriptor;
import org.apache.flink.api.common.typeinfo.Types;
import org.apache.flink.configuration.Configuration;
import org.apache.flink.core.execution.SavepointFormatType;
import org.apache.flink.runtime.jobgraph.JobGraph;
import org.apache.flink.runtime.jobgraph.SavepointRestoreSettings;
import org.apache.flink.runtime.minicluster.MiniCluster;
import org.apache.flink.runtime.minicluster.MiniClusterConfiguration;
import org.apache.flink.runtime.state.FunctionInitializationContext;
import org.apache.flink.runtime.state.FunctionSnapshotContext;
import org.apache.flink.streaming.api.checkpoint.CheckpointedFunction;
import org.apache.flink.streaming.api.datastream.DataStream;
import org.apache.flink.streaming.api.environment.StreamExecutionEnvironment;
import org.apache.flink.streaming.api.functions.sink.v2.DiscardingSink;
import org.apache.flink.streaming.api.functions.source.legacy.SourceFunction;
import org.apache.flink.table.data.GenericRowData;
import org.apache.flink.table.data.RowData;
import org.apache.flink.table.data.StringData;
import org.apache.flink.table.runtime.typeutils.InternalTypeInfo;
import org.apache.flink.table.types.logical.RowType;
import org.apache.iceberg.catalog.TableIdentifier;
import org.apache.iceberg.flink.CatalogLoader;
import org.apache.iceberg.flink.FlinkSchemaUtil;
import org.apache.iceberg.flink.TableLoader;
import org.apache.iceberg.flink.sink.FlinkSink;
import org.apache.iceberg.flink.sink.IcebergSink;
import org.apache.iceberg.flink.source.IcebergSource;
import org.apache.iceberg.shaded.com.fasterxml.jackson.databind.JsonNode;
import org.apache.iceberg.shaded.com.fasterxml.jackson.databind.ObjectMapper;

/** A Flink cluster on loopback. It takes a command on each line of its input, and answers each on a line, in JSON. */
public class Cluster {
  private static final ObjectMapper JSON = new ObjectMapper();
  // By table. Like a Kafka topic, a feed outlives its job, and a checkpoint holds a position in it.
  private static final Map<String, List<JsonNode>> FEEDS = new ConcurrentHashMap<>();
  private static final Map<String, Integer> POSITIONS = new ConcurrentHashMap<>();
  private static final List<List<Object>> READ = new CopyOnWriteArrayList<>();

  private final Map<String, JobID> jobs = new ConcurrentHashMap<>();
  private final Configuration settings;
  private final CatalogLoader catalog;
  private final MiniCluster cluster;
  private final String folder;

  Cluster(String folder) throws Exception {
    this.folder = "file://" + folder;
    settings = Configuration.fromMap(Map.of(
        "pipeline.object-reuse", "true",
        "restart-strategy.type", "none",
        "execution.checkpointing.dir", this.folder + "/checkpoints",
        "execution.checkpointing.num-retained", "1000",
        "execution.checkpointing.externalized-checkpoint-retention", "RETAIN_ON_CANCELLATION",
        "rest.bind-port", "0"));
    for (String key : List.of("rest.address", "rest.bind-address", "jobmanager.rpc.address", "jobmanager.bind-host",
        "taskmanager.host", "taskmanager.bind-host")) {
      settings.setString(key, "127.0.0.1");
    }
    catalog = CatalogLoader.custom(
        "lake",
        Map.of("uri", "jdbc:sqlite:" + folder + "/catalog.db?busy_timeout=60000", "warehouse", this.folder),
        new org.apache.hadoop.conf.Configuration(),
        "org.apache.iceberg.jdbc.JdbcCatalog");
    cluster = new MiniCluster(
        new MiniClusterConfiguration.Builder().setConfiguration(settings).setNumSlotsPerTaskManager(8).build());
    cluster.start();
  }

  public static void main(String[] arguments) throws Exception {
    PrintStream answers = new PrintStream(System.out, true, StandardCharsets.UTF_8);
    System.setOut(System.err);
    Cluster cluster = new Cluster(arguments[0]);
    BufferedReader commands = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
    for (String line; (line = commands.readLine()) != null; ) {
      try {
        answers.println(JSON.writeValueAsString(Map.of("result", cluster.run(JSON.readTree(line)))));
      } catch (Throwable error) {
        StringWriter trace = new StringWriter();
        error.printStackTrace(new PrintWriter(trace));
        answers.println(JSON.writeValueAsString(Map.of("error", trace.toString())));
      }
    }
    System.exit(0);
  }

  private Object run(JsonNode command) throws Exception {
    String table = command.get("table").asText();
    JobID job = jobs.get(table);
    List<JsonNode> feed = FEEDS.computeIfAbsent(table, name -> new CopyOnWriteArrayList<>());
    switch (command.get("do").asText()) {
      case "read":
        return read(table);
      case "start":
        return start(table, command);
      case "send":
        command.get("rows").forEach(feed::add);
        while (POSITIONS.getOrDefault(table, -1) < feed.size()) {
          requireAlive(job);
          Thread.sleep(10);
        }
        return feed.size();
      case "checkpoint":
        return cluster.triggerCheckpoint(job).get();
      case "savepoint": // Flink commits nothing when one completes
        return cluster.triggerSavepoint(job, folder + "/savepoints", false, SavepointFormatType.CANONICAL).get();
      case "check":
        return requireAlive(job);
      case "cancel":
        if (!cluster.getJobStatus(job).get().isGloballyTerminalState()) {
          cluster.cancelJob(job).get();
        }
        return cluster.requestJobResult(job).get().isSuccess();
      default:
        throw new IllegalArgumentException(command.toString());
    }
  }

  private JobStatus requireAlive(JobID job) throws Exception {
    JobStatus status = cluster.getJobStatus(job).get();
    if (status == JobStatus.FAILING || status.isGloballyTerminalState()) {
      cluster.requestJobResult(job).get().toJobExecutionResult(getClass().getClassLoader());
    }
    return status;
  }

  private String start(String table, JsonNode command) throws Exception {
    StreamExecutionEnvironment flink = new StreamExecutionEnvironment(settings).setParallelism(1);
    flink.enableCheckpointing(365 * 86_400_000L); // in effect, on request only
    TableLoader loader = open(table);
    RowType type = FlinkSchemaUtil.convert(loader.loadTable().schema());
    DataStream<RowData> rows = flink.addSource(new Feed(table, type), InternalTypeInfo.of(type)).uid("feed");
    boolean upsert = command.get("upsert").asBoolean();
    List<String> key = upsert ? List.of("id") : null;
    if (command.get("sink").asText().equals("FlinkSink")) {
      FlinkSink.forRowData(rows).tableLoader(loader).upsert(upsert).equalityFieldColumns(key).uidPrefix("s").append();
    } else {
      IcebergSink.forRowData(rows).tableLoader(loader).upsert(upsert).equalityFieldColumns(key).uidSuffix("s").append();
    }
    JobGraph graph = flink.getStreamGraph().getJobGraph();
    if (command.hasNonNull("resume")) {
      graph.setSavepointRestoreSettings(SavepointRestoreSettings.forPath(command.get("resume").asText(), false));
    }
    POSITIONS.remove(table);
    JobID job = cluster.submitJob(graph).get().getJobID();
    jobs.put(table, job);
    while (requireAlive(job) != JobStatus.RUNNING || !allTasksRun(job)) {
      Thread.sleep(10);
    }
    return job.toString();
  }

  private boolean allTasksRun(JobID job) throws Exception {
    for (var task : cluster.getExecutionGraph(job).get().getAllExecutionVertices()) {
      if (!task.getExecutionState().name().equals("RUNNING")) {
        return false;
      }
    }
    return true;
  }

  private List<List<Object>> read(String table) throws Exception {
    StreamExecutionEnvironment flink = new StreamExecutionEnvironment(settings).setParallelism(1);
    TableLoader loader = open(table);
    RowType type = FlinkSchemaUtil.convert(loader.loadTable().schema());
    READ.clear();
    IcebergSource<RowData> source = IcebergSource.forRowData().tableLoader(loader).streaming(false).build();
    flink.fromSource(source, WatermarkStrategy.noWatermarks(), table, InternalTypeInfo.of(type))
        .map(row -> {
          List<Object> values = new ArrayList<>();
          for (int column = 0; column < type.getFieldCount(); column++) {
            Object value = RowData.createFieldGetter(type.getTypeAt(column), column).getFieldOrNull(row);
            values.add(value instanceof StringData ? value.toString() : value);
          }
          return READ.add(values);
        })
        .sinkTo(new DiscardingSink<>());
    cluster.executeJobBlocking(flink.getStreamGraph().getJobGraph());
    return READ;
  }

  private TableLoader open(String table) {
    TableLoader loader = TableLoader.fromCatalog(catalog, TableIdentifier.parse(table));
    loader.open();
    return loader;
  }

  private static class Feed implements SourceFunction<RowData>, CheckpointedFunction {
    private final String table;
    private final RowType type;
    private transient ListState<Integer> saved;
    private volatile boolean cancelled;
    private int position;

    Feed(String table, RowType type) {
      this.table = table;
      this.type = type;
    }

    @Override
    public void run(SourceContext<RowData> output) throws Exception {
      for (List<JsonNode> feed = FEEDS.get(table); !cancelled; Thread.sleep(10)) {
        synchronized (output.getCheckpointLock()) {
          for (; position < feed.size(); position++) {
            output.collect(row(feed.get(position)));
          }
        }
        POSITIONS.put(table, position);
      }
    }

    private RowData row(JsonNode values) {
      GenericRowData row = new GenericRowData(values.size());
      for (int column = 0; column < values.size(); column++) {
        JsonNode value = values.get(column);
        switch (type.getTypeAt(column).getTypeRoot()) {
          case BIGINT -> row.setField(column, value.asLong());
          case INTEGER -> row.setField(column, value.asInt());
          default -> row.setField(column, StringData.fromString(value.asText()));
        }
      }
      return row;
    }

    @Override
    public void cancel() {
      cancelled = true;
    }

    @Override
    public void snapshotState(FunctionSnapshotContext context) throws Exception {
      saved.update(List.of(position));
    }

    @Override
    public void initializeState(FunctionInitializationContext context) throws Exception {
      saved = context.getOperatorStateStore().getListState(new ListStateDescriptor<>("position", Types.INT));
      saved.get().forEach(restored -> position = restored);
    }
  }
}
