// Package faulttest holds tests that break real RabbitMQ nodes, and the links
// to them, under a client that uses only Ferry's public API. The slow ones
// have the build tag chaos. docs/rabbitmq-faults.md has their results.
package faulttest
