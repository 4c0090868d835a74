import com.rabbitmq.client.AMQP.BasicProperties;
import com.rabbitmq.client.Channel;
import com.rabbitmq.client.Connection;
import com.rabbitmq.client.ConnectionFactory;
import com.rabbitmq.client.MessageProperties;
import java.io.IOException;
import java.util.concurrent.BlockingQueue;
import java.util.concurrent.LinkedBlockingQueue;
import java.util.concurrent.TimeUnit;

/**
 * Rounds with RabbitMQ's Java client, which never reconnects here. rounds.ts describes the output.
 * A message passes two transactions: one sends it, and one acks it and passes it on.
 */
public class Rounds {
  static final String REPLY_TO = "amq.rabbitmq.reply-to";

  public static void main(String[] arguments) throws Exception {
    ConnectionFactory factory = new ConnectionFactory();
    factory.setUri(arguments[0]);
    factory.setAutomaticRecoveryEnabled(false);
    Connection connection = factory.newConnection();
    long timeoutS = Long.parseLong(arguments[1]);

    Channel sender = open(connection);
    for (String queue : new String[] {"work", "done", "calls"}) sender.queueDeclare(queue, true, false, false, null);
    sender.txSelect();

    Channel relay = open(connection);
    relay.txSelect();
    relay.basicConsume("work", false, (tag, message) -> {
      send(relay, "done", new String(message.getBody()));
      relay.basicAck(message.getEnvelope().getDeliveryTag(), false);
      relay.txCommit();
    }, Rounds::cancelled);

    Channel server = open(connection);
    server.basicConsume("done", false, (tag, message) -> {
      String id = new String(message.getBody());
      System.out.println(id.equals("void") ? "error a message that was rolled back arrived" : "received " + id);
      server.basicAck(message.getEnvelope().getDeliveryTag(), false);
    }, Rounds::cancelled);
    server.basicConsume("calls", false, (tag, message) -> {
      server.basicPublish("", message.getProperties().getReplyTo(), null, message.getBody());
      server.basicAck(message.getEnvelope().getDeliveryTag(), false);
    }, Rounds::cancelled);

    Channel caller = open(connection);
    BlockingQueue<String> replies = new LinkedBlockingQueue<>();
    caller.basicConsume(REPLY_TO, true, (tag, message) -> replies.add(new String(message.getBody())), Rounds::cancelled);

    for (int round = 0; ; round++) {
      String number = String.valueOf(round);
      System.out.println("begin " + number);
      send(sender, "work", "void");
      sender.txRollback();
      for (int index = 0; index < 5; index++) send(sender, "work", number + "." + index);
      sender.txCommit();
      for (int index = 0; index < 5; index++) System.out.println("sent " + number + "." + index);

      caller.basicPublish("", "calls", new BasicProperties.Builder().replyTo(REPLY_TO).build(), number.getBytes());
      String reply;
      do reply = replies.poll(timeoutS, TimeUnit.SECONDS);
      while (reply != null && !reply.equals(number));
      System.out.println((reply == null ? "timeout " : "answered ") + number);
      Thread.sleep(50);
    }
  }

  static Channel open(Connection connection) throws IOException {
    Channel channel = connection.createChannel();
    channel.addShutdownListener(cause -> System.out.println("error " + cause.getMessage()));
    channel.addReturnListener(returned -> System.out.println("error returned: " + returned.getReplyText()));
    channel.basicQos(3);
    return channel;
  }

  static void send(Channel channel, String queue, String body) throws IOException {
    channel.basicPublish("", queue, true, MessageProperties.PERSISTENT_BASIC, body.getBytes());
  }

  static void cancelled(String tag) {
    System.out.println("error cancelled");
  }
}
