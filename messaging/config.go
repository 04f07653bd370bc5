package messaging

import "time"

// PublisherConfig configures a Publisher. The zero value confirms every
// message.
type PublisherConfig struct {
	// Name is each message's From, and is online for Connection.Watch while
	// any publisher holds it.
	Name string
	// Topology is declared now and after every reconnect.
	Topology Topology
	// MaxAttempts is how often a message is sent while the broker does not
	// confirm it: 5 if zero, and until the deadline if -1.
	MaxAttempts int
	// NoConfirm returns from Publish without waiting for the broker, so a
	// message may be lost, or reach no queue, with no error.
	NoConfirm bool
	// Mandatory makes a Topic or Exchange message that reaches no queue an
	// ErrNoRoute. It cannot be combined with NoConfirm.
	Mandatory bool
}

// ConsumerConfig configures a Consumer. Both fields may be empty; replicas of
// a service leave them so, and share a Group or a Queue.
type ConsumerConfig struct {
	// Name is unique in its realm or vhost while the consumer lives.
	Name string
	// ID names the consumer's own queues in place of Name.
	ID string
}

// SubscriptionConfig selects messages and says how to handle them. It needs
// at least one of Topic, From and Queue, or an unnamed queue in Topology.
type SubscriptionConfig struct {
	// Topic is a topic or a pattern: "+" is one level, and a final "#" is
	// zero or more.
	Topic string
	// From keeps only topic messages from the publisher with this Name.
	From string
	// Queue is the durable queue to consume, which is created if missing.
	// With Topic or From, the queue is bound to them.
	Queue string
	// Group shares the selected messages, through one durable queue, among
	// the subscriptions with this Group, Topic and From.
	Group string
	// Topology is declared now and after every reconnect.
	Topology Topology
	// Durable keeps collecting while this consumer is away. It needs the
	// consumer's Name or ID.
	Durable bool
	// Existing says that Queue is someone else's, so nothing is declared.
	// Retries then wait in this process, holding a prefetch slot, and a dead
	// letter is rejected to the queue's own dead-letter exchange, if it has one.
	Existing bool
	// Concurrency is how many handlers may run at once: 1 if zero.
	Concurrency int
	// Prefetch is how many unsettled messages the subscription may hold, up
	// to 65535: if zero, 32 or twice Concurrency, whichever is more.
	Prefetch int
	// Retry says when a failed message comes again.
	Retry RetryPolicy
	// AckTimeout, counted from the handler's start, cancels its context and
	// fails the attempt. Zero is no limit.
	AckTimeout time.Duration
	// NoAck handles each message at most once: a failure is not retried, and
	// setting Retry too gives an EventWarning.
	NoAck bool
	// Once ends the subscription, with an Err, when the link drops.
	Once bool
}

// RetryPolicy spaces out a message's attempts. After attempt n fails, the
// message waits Delay × Backoff^(n-1), but no longer than MaxDelay.
type RetryPolicy struct {
	MaxAttempts int           // before it is a dead letter: 10 if zero; -1 is no limit
	Delay       time.Duration // 1 s if zero
	MaxDelay    time.Duration // if zero, 5 min or Delay, whichever is more
	Backoff     float64       // 2 if zero; 1 is a fixed delay
}

// RPCConfig configures an RPC client.
type RPCConfig struct {
	// Name is each request's From, and is held as a publisher's is.
	Name string
	// Timeout bounds a call whose context has no deadline: 30 s if zero.
	Timeout time.Duration
}
