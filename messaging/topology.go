package messaging

import "time"

// A Topology is a set of exchanges, queues and bindings, declared in that
// order. Declaring what already exists in the same form changes nothing; a
// mismatch is an ErrInvalid that names the queue or exchange and the setting.
type Topology struct {
	Exchanges []Exchange
	Queues    []Queue
	Bindings  []Binding
}

// An Exchange routes messages as AMQP does. It is durable by default.
type Exchange struct {
	Name       string
	Type       string // "direct" if empty, "topic", "fanout", "headers", or a plugin's
	Transient  bool   // gone when the broker restarts
	AutoDelete bool   // gone with its last binding
	Internal   bool   // reached only from other exchanges
	Passive    bool   // only check that it exists, else ErrNotFound
	Arguments  map[string]any
}

// A Queue holds messages until they are settled. It is durable by default.
type Queue struct {
	// Name may be empty for one queue in a subscription's Topology. The broker
	// then names it, anew on each link; it is exclusive, bindings with no
	// destination lead to it, and the subscription consumes it.
	Name       string
	Transient  bool          // gone when the broker restarts
	Exclusive  bool          // this connection's alone, and gone with its link
	AutoDelete bool          // gone with its last consumer
	Passive    bool          // only check that it exists, else ErrNotFound
	Expires    time.Duration // gone after this long with no consumer; never if zero
	// MaxLength is about how many ready messages it holds before a publish
	// fails with ErrUnconfirmed. Zero is no limit.
	MaxLength int
	Arguments map[string]any
}

// A Binding routes from Exchange to either Queue or ToExchange.
type Binding struct {
	Exchange, Queue, RoutingKey string
	ToExchange                  string
	Arguments                   map[string]any // what a headers exchange matches
}
