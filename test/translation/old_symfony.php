<?php
// Symfony Messenger's transport, sending with a delay and polling for what is due. See flows.ts.

require $argv[1];

use Symfony\Component\Messenger\Bridge\Amqp\Transport\Connection;

$stopping = false;
pcntl_async_signals(true);
pcntl_signal(SIGTERM, function () use (&$stopping) {
    $stopping = true;
});
$options = ["confirm_timeout" => 60, "connection_name" => "symfony"];
$connection = Connection::fromDsn(getenv("AMQP_URL") . "/messages", $options);
$connection->setup();

for ($number = 0; ; usleep(100_000)) {
    if (!$stopping) {
        echo "sent symfony $number\n";
        $connection->publish((string) $number++, [], 2000);
    }
    while ($message = $connection->get("messages")) {
        echo "received symfony {$message->getBody()}\n";
        $connection->ack($message, "messages");
    }
}
