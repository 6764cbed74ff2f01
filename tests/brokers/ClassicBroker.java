import org.apache.activemq.broker.BrokerFactory;
import org.apache.activemq.broker.BrokerService;

/** Runs ActiveMQ Classic from a broker URI and connector URIs: its jars have no main class. */
public class ClassicBroker {
    public static void main(String[] uris) throws Exception {
        BrokerService broker = BrokerFactory.createBroker(uris[0]);
        for (int i = 1; i < uris.length; i++) {
            broker.addConnector(uris[i]);
        }
        broker.start();
        broker.waitUntilStarted();
        System.out.println("Broker is ready");
        broker.waitUntilStopped();
    }
}
