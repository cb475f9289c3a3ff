import java.net.InetSocketAddress;
import java.util.Map;
import org.apache.hadoop.conf.Configuration;
import org.apache.iceberg.CatalogUtil;
import org.apache.iceberg.rest.RESTCatalogAdapter;
import org.apache.iceberg.rest.RESTCatalogServlet;
import org.eclipse.jetty.ee10.servlet.ServletContextHandler;
import org.eclipse.jetty.server.Server;

/** Iceberg's own REST catalog, whose launcher would listen on every address. */
public class RestServer {
  /** The port, a SQLite file, the warehouse, and the class that stores metadata files. */
  public static void main(String[] given) throws Exception {
    var settings =
        Map.of(
            "type", "jdbc",
            "uri", "jdbc:sqlite:" + given[1],
            "clients", "1",
            "jdbc.schema-version", "V1",
            "warehouse", given[2],
            "io-impl", given[3]);
    var catalog = CatalogUtil.buildIcebergCatalog("lake", settings, new Configuration());
    var handler = new ServletContextHandler();
    handler.addServlet(new RESTCatalogServlet(new RESTCatalogAdapter(catalog)), "/*");
    var server = new Server(new InetSocketAddress("127.0.0.1", Integer.parseInt(given[0])));
    server.setHandler(handler);
    server.start();
    server.join();
  }
}
