// Package messaging is what applications import to publish, consume and call
// over any Ferry transport. It depends on the standard library alone; a
// program's main package picks the broker by URL with package transport.
//
// Every interface here is safe for concurrent use, and may gain methods in a
// later release: embed it if you implement one in a test.
//
// The context of a call bounds that call alone, never the life of what it
// returns. A call whose context has no deadline gets one of 30 seconds.
package messaging

import "context"

// A Connection is a link to a broker that repairs itself: after an outage it
// restores topology, names and subscriptions.
type Connection interface {
	// Publisher declares cfg.Topology and announces cfg.Name.
	Publisher(ctx context.Context, cfg PublisherConfig) (Publisher, error)
	// Consumer claims cfg.Name, or fails with ErrNameTaken.
	Consumer(ctx context.Context, cfg ConsumerConfig) (Consumer, error)
	// RPC returns a client for calls. A server is an ordinary subscription
	// whose handler replies.
	RPC(ctx context.Context, cfg RPCConfig) (RPC, error)
	// Admin returns the broker's administration.
	Admin() Admin
	// Watch calls f with the present state of a name, then with each change,
	// one call at a time, until stop is called or the connection closes.
	Watch(ctx context.Context, role Role, name string, f func(online bool)) (stop func(), err error)
	// Health is nil while connected with every subscription running.
	// Otherwise it says why not, such as ErrBlocked. It does not block.
	Health() error
	// Close stops intake, lets running handlers and Pending messages finish
	// with working publishers, flushes confirms and acknowledgements, and
	// hands back the rest. When ctx ends it cancels the handlers and returns
	// the context's error. It may be repeated.
	Close(ctx context.Context) error
}

// A Publisher sends messages.
type Publisher interface {
	// Publish sends msgs, pipelined and in order, and waits until every queue
	// that they reach has them. While the link is down or the broker blocks,
	// it waits. An error that is ErrUnconfirmed means that the message may
	// have been delivered; any other, that it was not. With several messages
	// the error is a *BatchError. Publish neither changes nor keeps msgs.
	Publish(ctx context.Context, msgs ...Message) error
	// Close waits for the publishes under way and gives up the name.
	Close(ctx context.Context) error
}

// A Consumer holds a name and the subscriptions made under it.
type Consumer interface {
	// Subscribe runs h on each message that cfg selects. Once it returns,
	// every later matching publish reaches the subscription at least once.
	Subscribe(ctx context.Context, cfg SubscriptionConfig, h Handler) (Subscription, error)
	// ClearSubscriptions closes each subscription. The consumer stays usable.
	ClearSubscriptions(ctx context.Context) error
	// Close closes each subscription and gives up the name.
	Close(ctx context.Context) error
}

// A Subscription is a handler running on a queue.
type Subscription interface {
	// Queue is the name of the queue, given or derived.
	Queue() string
	// Stats counts what this subscription has done so far.
	Stats() Stats
	// Done is closed once the subscription has ended.
	Done() <-chan struct{}
	// Err says why it ended. It is nil while it runs and after Close.
	Err() error
	// Close drains as Connection.Close does. A durable queue keeps collecting;
	// any other is deleted. A handler may close its own subscription by
	// passing its context: Close then starts the drain and does not wait.
	Close(ctx context.Context) error
	// Unsubscribe is Close, and also deletes a durable queue that was derived
	// for this consumer alone. A Queue's or a Group's queue stays.
	Unsubscribe(ctx context.Context) error
}

// An RPC makes calls and matches replies to them.
type RPC interface {
	// Call sends req and waits for its reply. It fails at once with ErrNoRoute
	// if req reaches no queue, and with a *RemoteError if the handler fails.
	// After ErrUnconfirmed or a timeout the handler may have run. Call sets
	// the request's ReplyTo and CorrelationID.
	Call(ctx context.Context, req Message) (Message, error)
	// Close ends the calls under way with ErrClosed.
	Close(ctx context.Context) error
}

// Admin manages queues, exchanges and dead letters. A method that names a
// missing queue fails with ErrNotFound, unless it says otherwise.
type Admin interface {
	// Declare creates what t describes, once. What must be there again after
	// an outage belongs in a publisher's or subscription's Topology.
	Declare(ctx context.Context, t Topology) error
	// Inspect counts a queue's messages, consumers and dead letters.
	Inspect(ctx context.Context, queue string) (QueueInfo, error)
	// Get takes one message, or fails with ErrEmpty. The caller settles it;
	// Requeue follows the default RetryPolicy. A message that is unsettled
	// when the connection closes goes back to its queue.
	Get(ctx context.Context, queue string) (*Delivery, error)
	// DeadLetters lists up to limit dead letters, oldest first, and removes
	// none. A limit of 0 lists them all.
	DeadLetters(ctx context.Context, queue string, limit int) ([]DeadLetter, error)
	// Replay puts the dead letters with these IDs back on their queue, as
	// first attempts, and counts them. With no IDs it replays all that are
	// present at the call. An ID that matches nothing is not counted. At the
	// queue's MaxLength it stops with ErrUnconfirmed, and the rest stay dead.
	Replay(ctx context.Context, queue string, ids ...string) (int, error)
	// Discard deletes dead letters, chosen as Replay chooses them.
	Discard(ctx context.Context, queue string, ids ...string) (int, error)
	// Purge deletes a queue's ready messages and counts them.
	Purge(ctx context.Context, queue string) (int, error)
	// Unbind removes a binding, if it exists.
	Unbind(ctx context.Context, b Binding) error
	// DeleteQueue deletes a queue, if it exists, with its messages, waiting
	// retries and dead letters. A running subscription declares it again.
	DeleteQueue(ctx context.Context, queue string) error
	// DeleteExchange deletes an exchange, if it exists, with its bindings.
	DeleteExchange(ctx context.Context, exchange string) error
}

// A Role says whose name is watched. The two roles' names are separate.
type Role int

// The roles that Connection.Watch takes.
const (
	RoleProducer Role = iota + 1 // a PublisherConfig.Name or RPCConfig.Name
	RoleConsumer                 // a ConsumerConfig.Name
)

// String returns "producer" or "consumer".
func (r Role) String() string { return nameOf(r, "Role", "", "producer", "consumer") }

// QueueInfo is a queue's state at one moment.
type QueueInfo struct {
	Messages    int // ready: neither with a consumer nor waiting for a retry
	Consumers   int
	DeadLetters int
}

// Stats counts a subscription's deliveries in this process.
type Stats struct {
	Delivered    int // handler runs
	Acked        int
	Retried      int
	DeadLettered int
	Expired      int // received too late to be handled
	TimedOut     int // attempts ended by AckTimeout
	Panics       int
	InFlight     int // being handled or Pending now
}
