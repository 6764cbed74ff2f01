# Brokers to try mqproxy with, for those who prefer containers to `make brokers`:
#
#     docker compose -f conf/compose.yaml up -d rabbitmq
#
# The comment above each one gives its URL. They are reachable from this machine only, have
# well-known passwords or none, and lose their data on `docker compose down`. The tests do
# not use this file, and run other versions.
name: mqproxy-brokers

services:
  # amqp://guest:guest@127.0.0.1:5673/%2F
  rabbitmq:
    image: rabbitmq:4.2-management
    configs:
      - source: rabbitmq-plugins
        target: /etc/rabbitmq/enabled_plugins
    ports:
      - 127.0.0.1:5673:5672 # AMQP; 5672 is left for mqproxy
      - 127.0.0.1:61623:61613 # STOMP; 61613 is left for mqproxy
      - 127.0.0.1:15684:15674 # Web STOMP; 15674 is left for mqproxy
      - 127.0.0.1:15672:15672 # management

  # activemq://127.0.0.1:61633
  activemq:
    image: apache/activemq-classic:6.1.7
    ports:
      - 127.0.0.1:61633:61613
      - 127.0.0.1:61636:61616 # JMS (OpenWire)

  # artemis://127.0.0.1:61643
  artemis:
    image: apache/activemq-artemis:2.40.0
    environment:
      ANONYMOUS_LOGIN: "true"
    ports:
      - 127.0.0.1:61643:61613
      - 127.0.0.1:61646:61616 # JMS (core)

  # kafka://127.0.0.1:9092
  kafka:
    image: apache/kafka:4.1.0
    ports:
      - 127.0.0.1:9092:9092

  # control_store = "postgresql://postgres:postgres@127.0.0.1:5432/postgres"
  postgresql:
    image: postgres:17
    environment:
      POSTGRES_PASSWORD: postgres
    ports:
      - 127.0.0.1:5432:5432

configs:
  rabbitmq-plugins:
    content: "[rabbitmq_stomp, rabbitmq_web_stomp, rabbitmq_management]."
