// Package rabbitmq holds tests of Ferry beside npm's rabbitmq-client and
// amqplib on a real RabbitMQ. They have the build tag interop, and
// `make interop` runs them.
package rabbitmq
