package messaging

import (
	"fmt"
	"time"
)

// Limits on what is sent, in bytes unless they say otherwise. They are the
// same on every transport, are checked before sending, and give ErrInvalid.
const (
	MaxBodySize    = 16 << 20
	MaxNameSize    = 255      // a topic, queue, name, header name, ID or other text property
	MaxHeadersSize = 64 << 10 // all of a message's header names and values together
	MaxHeaders     = 1024     // entries
)

// A Message is a body with an address. The address is exactly one of Topic,
// Queue, or Exchange with its RoutingKey.
type Message struct {
	// Topic reaches every subscription that matches. Its levels are
	// case-sensitive and split by "/". On RabbitMQ the topic "users/visit" is
	// the routing key "users.visit".
	Topic string
	// Queue reaches that work queue, which must exist.
	Queue string
	// Exchange and RoutingKey route as AMQP does, verbatim.
	Exchange, RoutingKey string

	Body []byte
	// Headers may not use the names that brokers act on: CC, BCC, x-death,
	// x-delivery-count, x-acquired-count, and any that begins with "ferry-".
	Headers map[string]string
	// ID is a new UUID if empty. A resend or a retry keeps it.
	ID string
	// Key orders handling: in a subscription, messages with one Key run one
	// at a time.
	Key string
	// TTL is how long after Publish the message may still reach a handler.
	// Zero is for ever.
	TTL time.Duration

	ContentType, CorrelationID string
	// ReplyTo is the queue to which Delivery.Reply sends.
	ReplyTo string

	// The other AMQP properties. Every transport carries them.
	ContentEncoding, Type, AppID string
	UserID                       string    // RabbitMQ accepts only the connection's own user
	Timestamp                    time.Time // carried in whole seconds
	Priority                     uint8
	Transient                    bool // the broker need not write it to disk

	// Native is a driver's own detail, such as typed AMQP headers.
	Native any
}

// A DeadLetter is a message that was dropped or used up its attempts.
type DeadLetter struct {
	Message
	From     string // the publisher's Name
	Reason   string
	Attempts int
	At       time.Time
}

// nameOf spells an enumeration's value, whose names are given in order.
func nameOf[E ~int](value E, typeName string, names ...string) string {
	if value < 0 || int(value) >= len(names) || names[value] == "" {
		return fmt.Sprintf("%s(%d)", typeName, int(value))
	}
	return names[value]
}
