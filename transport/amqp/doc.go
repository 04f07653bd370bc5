// Package amqp is Ferry's driver for RabbitMQ 3.10 and later. Importing it
// registers the schemes amqp and amqps:
//
//	import _ "github.com/ferrymq/ferry/transport/amqp"
//
// docs/rabbitmq.md has the details.
//
// # Address
//
//	amqp[s]://user:password@host:port[,host:port]/vhost?heartbeat=10&connection_timeout=5000
//
// Missing parts are guest, localhost, 5672 (5671 with TLS) and the vhost "/".
// Several hosts are tried in turn. The other parameters are channel_max,
// exchange, auth_mechanism, cacertfile, certfile, keyfile and
// server_name_indication.
//
// # Guarantees
//
// All of those in package messaging. Ferry's queues are quorum queues, and a
// retry or dead letter is confirmed before its original is acknowledged, so a
// crash can duplicate a message but not lose it. Consuming and publishing use
// separate sockets, so consumers keep draining during a resource alarm.
//
// # Mapping
//
// A Queue is the queue of that name. A Topic goes through the topic exchange
// "ferry", with "/" and "." swapped. Exchange and RoutingKey are used as they
// are. Retries and dead letters are kept in queues whose names begin with
// "ferry.". Typed headers are a [Table] in Message.Native, and [Acquire] gives
// a raw channel.
//
// # Limits
//
// Retries are brought back by the queue's subscriptions, or by Admin's Get and
// Inspect, and their due times rely on the clients' clocks. A message that
// kills its consumer is found only on a quorum queue. RabbitMQ's streams can be
// published to, but not read.
package amqp
