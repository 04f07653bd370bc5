package driver

import (
	"context"
	"time"

	"github.com/ferrymq/ferry/messaging"
)

// A Source says what Link.Consume receives.
type Source struct {
	// Queue is the queue's name, given or derived. It is empty for Replies.
	Queue string
	Kind  Kind
	// Pattern and From select the topic messages that the queue is bound to.
	// An empty Pattern binds nothing, and an empty From is any publisher.
	Pattern, From string
	// Prefetch is the most unsettled messages that the stream may hold.
	Prefetch int
	// Done is closed once the subscription will not consume again, on this link
	// or another. It is nil for Replies.
	Done <-chan struct{}

	// What the application asked for, with defaults filled in. Ferry acts on
	// it; it is here for a broker that has groups or retries of its own.
	Consumer     messaging.ConsumerConfig
	Subscription messaging.SubscriptionConfig
}

// A Kind says how a Source's queue comes and goes.
type Kind uint8

// The kinds of Source.
const (
	// Durable uses the queue as it is, or creates a durable one.
	Durable Kind = iota
	// Temporary creates a queue that goes, with its retries and dead letters,
	// TemporaryQueueLife after its last consumer.
	Temporary
	// Existing creates nothing, and fails with messaging.ErrNotFound if the
	// queue is missing. Its messages are never settled with Retry, and Dead
	// rejects them to the queue's own dead-letter exchange, if it has one.
	Existing
	// Replies creates a queue for the answers to calls, which the driver
	// names and which goes with the stream. Its messages are not settled.
	Replies
)

// TemporaryQueueLife is how long a Temporary queue outlives its last consumer.
const TemporaryQueueLife = time.Minute

// How a message that keeps killing its consumer is found. Once it has come
// back unsettled SuspectAfter times it is delivered alone, and once it has
// been lost alone ConvictAfter times it is a dead letter with PoisonReason.
// A clean hand-back never counts toward ConvictAfter, and a stream gets no such
// suspect before its first Next: its workers may all be busy since an earlier link.
const (
	SuspectAfter = 5
	ConvictAfter = 5
	PoisonReason = "its consumer was lost each time that it was delivered"
)

// A StreamListener hears a stream's news. Its methods neither block nor call
// the driver, so they may be called with a lock held.
type StreamListener interface {
	// Ready reports that Next has a message, when it has not been called yet
	// or last had none. Extra calls do no harm.
	Ready()
	// Ended reports that the stream has stopped on a live link, say because
	// its queue was deleted. Ferry closes it and consumes again.
	Ended(err error)
}

// A Stream is one consumer on one queue.
type Stream interface {
	// Queue is the queue's name. For Replies it is the ReplyTo of calls.
	Queue() string
	// Next fills in, which is zero, with the next message that has arrived
	// and reports whether there was one. It does not block, and calls to it
	// do not overlap.
	Next(in *Inbound) bool
	// Cancel stops intake. When it returns, all that the broker had sent is
	// ready for Next. Settle keeps working.
	Cancel(ctx context.Context) error
	Settler
}

// A Settler settles the messages that it delivered, by their tags.
type Settler interface {
	// Settle starts to carry out s without blocking, and with no delay but to
	// share a write. It is called at most once for a tag, and does nothing
	// once the stream has ended or is closed. If the outcome cannot be
	// stored, the message must come again.
	Settle(s Settlement)
	// Close waits until the broker has the settlements so far, then hands
	// back every other message, using up no attempt. It is called once, on an
	// ended stream too, and leaves no goroutine. If ctx ends first it may go
	// on for a few seconds, but not past the link's Close.
	Close(ctx context.Context) error
}

// A Settlement is the outcome of one delivery.
type Settlement struct {
	Tag     uint64
	Outcome Outcome
	Delay   time.Duration // for Retry: whole milliseconds, at least one
	Reason  string        // for Dead: valid UTF-8, at most MaxReasonSize bytes
}

// MaxReasonSize bounds a dead letter's reason and the text of a call's failure.
const MaxReasonSize = 4 << 10

// An Outcome is what the broker does with a settled message.
type Outcome uint8

// The outcomes of a Settlement.
const (
	// Ack deletes the message.
	Ack Outcome = iota
	// Retry keeps it at the broker for Delay, then puts it at the back of its
	// own queue with Attempt one higher and Redelivered false.
	Retry
	// Dead keeps it among the queue's dead letters, with its Attempt.
	Dead
)
