import io.debezium.embedded.Connect;
import io.debezium.engine.DebeziumEngine;
import java.io.FileReader;
import java.io.IOException;
import java.util.Properties;
import java.util.concurrent.atomic.AtomicLong;

/** Runs Debezium embedded, converts nothing, and prints the count of rows after each batch. */
final class CountRows {
  public static void main(String[] arguments) throws IOException {
    var properties = new Properties();
    try (var file = new FileReader(arguments[0])) {
      properties.load(file);
    }
    var rows = new AtomicLong();
    DebeziumEngine.create(Connect.class)
        .using(properties)
        .notifying((batch, committer) -> System.out.println("rows " + rows.addAndGet(batch.size())))
        .using((success, message, error) -> {
          System.out.println(message + ": " + error);
          Runtime.getRuntime().halt(1);
        })
        .build()
        .run();
  }
}
