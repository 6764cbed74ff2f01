import org.apache.activemq.broker.BrokerService;

/** ActiveMQ Classic with 8 MiB for messages, a limit that a broker URI cannot set. */
public class SmallClassicBroker {
    public static void main(String[] connectors) throws Exception {
        BrokerService broker = new BrokerService();
        broker.setUseJmx(false);
        broker.getSystemUsage().getMemoryUsage().setLimit(8 << 20);
        broker.addConnector(connectors[0]);
        broker.start();
        broker.waitUntilStarted();
        System.out.println("Broker is ready");
        broker.waitUntilStopped();
    }
}
