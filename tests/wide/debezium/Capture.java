import io.debezium.engine.DebeziumEngine;
import io.debezium.engine.format.Json;
import java.io.FileReader;
import java.io.PrintStream;
import java.nio.charset.StandardCharsets;
import java.util.Properties;

/** Runs the connector of a properties file until its input ends, and writes each event's value as a line. */
public class Capture {
  public static void main(String[] arguments) throws Exception {
    var settings = new Properties();
    settings.load(new FileReader(arguments[0]));
    var events = new PrintStream(arguments[1], StandardCharsets.UTF_8);
    var engine =
        DebeziumEngine.create(Json.class)
            .using(settings)
            .using((success, message, error) -> {
              System.err.println(message);
              if (!success) Runtime.getRuntime().halt(1);
            })
            .notifying(event -> events.println(event.value()))
            .build();
    new Thread(engine).start();
    System.in.read();
    engine.close();
    System.exit(0);
  }
}
