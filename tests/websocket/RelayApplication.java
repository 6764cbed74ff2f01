import org.springframework.boot.SpringApplication;
import org.springframework.boot.autoconfigure.EnableAutoConfiguration;
import org.springframework.context.event.EventListener;
import org.springframework.messaging.handler.annotation.MessageMapping;
import org.springframework.messaging.handler.annotation.SendTo;
import org.springframework.messaging.simp.annotation.SendToUser;
import org.springframework.messaging.simp.broker.BrokerAvailabilityEvent;
import org.springframework.messaging.simp.config.MessageBrokerRegistry;
import org.springframework.stereotype.Controller;
import org.springframework.web.socket.config.annotation.EnableWebSocketMessageBroker;
import org.springframework.web.socket.config.annotation.StompEndpointRegistry;
import org.springframework.web.socket.config.annotation.WebSocketMessageBrokerConfigurer;

/** A chat server whose relay has Spring's defaults, but for the broker's host and port. */
@Controller
@EnableAutoConfiguration
@EnableWebSocketMessageBroker
public class RelayApplication implements WebSocketMessageBrokerConfigurer {
    public static void main(String[] arguments) {
        Thread.currentThread().setContextClassLoader(RelayApplication.class.getClassLoader());
        SpringApplication.run(RelayApplication.class, arguments);
    }

    @Override
    public void configureMessageBroker(MessageBrokerRegistry registry) {
        registry.setApplicationDestinationPrefixes("/app");
        registry.enableStompBrokerRelay("/topic", "/queue")
                .setRelayHost("127.0.0.1")
                .setRelayPort(Integer.getInteger("relay.port"));
    }

    @Override
    public void registerStompEndpoints(StompEndpointRegistry registry) {
        registry.addEndpoint("/ws");
    }

    @MessageMapping("/say")
    @SendTo("/topic/room")
    public String say(String text) {
        return "said " + text;
    }

    @MessageMapping("/whisper")
    @SendToUser("/queue/private")
    public String whisper(String text) {
        return "whispered " + text;
    }

    @EventListener
    public void report(BrokerAvailabilityEvent event) {
        System.out.println("relay available: " + event.isBrokerAvailable());
    }
}
