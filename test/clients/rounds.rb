# Rounds with bunny. rounds.ts describes the output.

require "bunny"
require "timeout"

url, timeout_s = ARGV
$stdout.sync = true

def report(line)
  $stdout.write("#{line}\n")
end

connection = Bunny.new(url, automatically_recover: false, continuation_timeout: 60_000).start
server = connection.create_channel
server.prefetch(3)
cancelled = ->(_) { report "error cancelled" }
server.queue("work", durable: true).subscribe(manual_ack: true, on_cancellation: cancelled) do |delivery, _, body|
  report "received #{body}"
  server.ack(delivery.delivery_tag)
end
server.queue("calls", durable: true).subscribe(on_cancellation: cancelled) do |_, properties, body|
  server.default_exchange.publish("re:#{body}", routing_key: properties.reply_to)
end

channel = connection.create_channel
channel.confirm_select
topic = channel.topic("events", durable: true)
channel.queue("work", durable: true).bind(topic, routing_key: "work.*")
replies = Queue.new
reply_queue = channel.queue("", exclusive: true)
reply_queue.subscribe(on_cancellation: cancelled) { |_, _, body| replies << body }

(0..).each do |round|
  report "begin #{round}"
  ids = (1..5).map { |index| "#{round}.#{index}" }
  ids.each { |id| topic.publish(id, routing_key: "work.new", persistent: true) }
  raise "a publish was nacked" unless channel.wait_for_confirms

  ids.each { |id| report "sent #{id}" }
  channel.default_exchange.publish(round.to_s, routing_key: "calls", reply_to: reply_queue.name)
  begin
    Timeout.timeout(timeout_s.to_f) { nil until replies.pop == "re:#{round}" }
    report "answered #{round}"
  rescue Timeout::Error
    report "timeout #{round}"
  end
  sleep 0.05
end
