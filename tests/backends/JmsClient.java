import jakarta.jms.*;
import java.io.*;
import java.nio.charset.StandardCharsets;

/**
 * A native program, driven by a test: `java JmsClient.java FACTORY_CLASS URL`.
 * Each line of input is a command, and gets one line of output.
 */
public class JmsClient {
    static final long PATIENCE = 30_000;
    static Session session;
    static MessageProducer producer;

    public static void main(String[] arguments) throws Exception {
        var factory = Class.forName(arguments[0]).getConstructor(String.class);
        var output = new PrintStream(System.out, true, StandardCharsets.UTF_8);
        var input = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
        try (var connection = ((ConnectionFactory) factory.newInstance(arguments[1])).createConnection()) {
            connection.start();
            session = connection.createSession(false, Session.AUTO_ACKNOWLEDGE);
            producer = session.createProducer(null);
            for (String line; (line = input.readLine()) != null; ) {
                String[] words = line.split(" ");
                output.println(run(words[0], session.createQueue(words[1])));
            }
        }
    }

    static String run(String command, Queue queue) throws JMSException {
        switch (command) {
            case "produce" -> {
                var text = session.createTextMessage("za\u017c\u00f3\u0142\u0107");
                text.setIntProperty("quantity", 3);
                text.setStringProperty("padded", "a\0\0");
                text.setJMSType("order");
                producer.send(queue, text);
                var bytes = session.createBytesMessage();
                bytes.writeBytes(new byte[] {0, -1});
                producer.send(queue, bytes);
                return "sent";
            }
            case "consume" -> {
                return describe(take(queue));
            }
            case "answer" -> {
                var request = take(queue);
                var answer = session.createTextMessage("pong");
                answer.setJMSCorrelationID(request.getJMSCorrelationID());
                producer.send(request.getJMSReplyTo(), answer);
                return describe(request);
            }
            case "call" -> {
                var answers = session.createTemporaryQueue();
                var request = session.createTextMessage("ping");
                request.setJMSReplyTo(answers);
                request.setJMSCorrelationID("call-1");
                producer.send(queue, request);
                var answer = describe(take(answers));
                answers.delete();
                return answer;
            }
            default -> throw new IllegalArgumentException(command);
        }
    }

    static Message take(Queue queue) throws JMSException {
        try (var consumer = session.createConsumer(queue)) {
            return consumer.receive(PATIENCE);
        }
    }

    static String describe(Message message) throws JMSException {
        String body = message instanceof TextMessage text
            ? "text " + text.getText()
            : "bytes " + new String(message.getBody(byte[].class), StandardCharsets.UTF_8);
        return String.join(" ", body, message.getJMSCorrelationID(), message.getStringProperty("region"),
            message.getStringProperty("JMSXGroupID"));
    }
}
