<?php
// Rounds with php-amqplib: one long-lived worker, and a connection for each publish, as web requests make.
// rounds.ts describes the output.

require 'PhpAmqpLib/autoload.php';

use PhpAmqpLib\Connection\AMQPStreamConnection;
use PhpAmqpLib\Exception\AMQPTimeoutException;
use PhpAmqpLib\Message\AMQPMessage;

[, $url, $timeoutS] = $argv;

function connect(string $url): AMQPStreamConnection
{
    $parts = parse_url($url);
    $vhost = substr($parts['path'], 1);
    return new AMQPStreamConnection(
        $parts['host'], $parts['port'], $parts['user'], $parts['pass'], $vhost,
        read_write_timeout: 30.0,
    );
}

$connection = connect($url);
$channel = $connection->channel();
$channel->basic_qos(0, 3, false);
foreach (['work', 'calls'] as $queue) {
    $channel->queue_declare($queue, durable: true, auto_delete: false);
}
[$replyTo] = $channel->queue_declare(exclusive: true);
$replies = [];
$channel->basic_consume('work', callback: function (AMQPMessage $message) {
    echo "received {$message->body}\n";
    $message->ack();
});
$channel->basic_consume('calls', callback: function (AMQPMessage $message) use ($channel) {
    $channel->basic_publish(new AMQPMessage("re:{$message->body}"), '', $message->get('reply_to'));
    $message->ack();
});
$channel->basic_consume($replyTo, no_ack: true, callback: function (AMQPMessage $message) use (&$replies) {
    $replies[$message->body] = true;
});

for ($round = 0; ; $round++) {
    echo "begin $round\n";
    foreach (['closed', 'dropped'] as $ending) {
        $brief = connect($url);
        $brief->channel()->basic_publish(new AMQPMessage("$round.$ending", ['delivery_mode' => 2]), '', 'work');
        if ($ending === 'closed') {
            $brief->close();
        } else {
            $brief->set_close_on_destruct(false);
            $brief->getIO()->close();
        }
        echo "sent $round.$ending\n";
    }
    $channel->basic_publish(new AMQPMessage("$round", ['reply_to' => $replyTo]), '', 'calls');
    try {
        while (!isset($replies["re:$round"])) {
            $channel->wait(timeout: (float) $timeoutS);
        }
        echo "answered $round\n";
    } catch (AMQPTimeoutException) {
        echo "timeout $round\n";
    }
    usleep(50_000);
}
