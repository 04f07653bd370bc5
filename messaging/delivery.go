package messaging

import (
	"context"
	"fmt"
	"slices"
	"sync"
)

// A Handler processes one message and settles it by what it returns.
//
// An error or a panic never acknowledges: with Drop the error is the dead
// letter's reason, and with any other status it means Requeue. The context
// ends at the subscription's AckTimeout, at a caller's deadline, or when
// Close runs out of time. Once its subscription is closing, an error that is
// ErrClosed hands the message back and uses up no attempt. The handler owns d,
// its bytes and its maps.
type Handler func(ctx context.Context, d *Delivery) (ConsumerStatus, error)

// A ConsumerStatus says what becomes of a delivery.
type ConsumerStatus int

// The ways to settle a delivery.
const (
	Ack     ConsumerStatus = iota // done
	Requeue                       // try again under the RetryPolicy
	Drop                          // dead-letter now
	Pending                       // manual acknowledgement: Delivery.Settle comes later
)

// String returns the constant's name.
func (s ConsumerStatus) String() string {
	return nameOf(s, "ConsumerStatus", "Ack", "Requeue", "Drop", "Pending")
}

// A Delivery is a message as a consumer receives it. It has only the address
// form that was published, so its Message can be published again.
type Delivery struct {
	Message
	From        string // the publisher's Name
	Attempt     int    // from 1
	Redelivered bool   // this attempt went to a consumer before, which did not settle it
	Tag         uint64 // the transport's number for this delivery
	Remaining   int    // from Admin.Get: the messages still ready

	// Responder carries out Reply and Settle. A test sets it to a *Recorder.
	Responder Responder
}

// A Responder carries out a Delivery's Reply and Settle.
type Responder interface {
	Reply(ctx context.Context, m Message) error
	Settle(s ConsumerStatus, cause error) error
}

var errNoResponder = fmt.Errorf("%w: this Delivery came from no subscription; in a test, set its Responder to a new(messaging.Recorder)", ErrInvalid)

// Reply sends m, which needs no address, to the queue that ReplyTo names,
// with the request's CorrelationID. A call takes one reply.
func (d *Delivery) Reply(ctx context.Context, m Message) error {
	if d.Responder == nil {
		return errNoResponder
	}
	return d.Responder.Reply(ctx, m)
}

// Settle ends a Pending delivery, or one from Admin.Get, as if a handler had
// returned s and cause. It may be called from any goroutine. The first
// settlement wins: a later one gets ErrClosed, as does one that comes after
// the AckTimeout or after the link that brought the message is gone.
func (d *Delivery) Settle(s ConsumerStatus, cause error) error {
	if d.Responder == nil {
		return errNoResponder
	}
	return d.Responder.Settle(s, cause)
}

// A Recorder is a Responder for tests that call a Handler directly. Its zero
// value is ready, and it is safe for concurrent use.
type Recorder struct {
	mu      sync.Mutex
	replies []Message
	settled bool
	status  ConsumerStatus
	cause   error
}

// Reply records m.
func (r *Recorder) Reply(_ context.Context, m Message) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.replies = append(r.replies, m)
	return nil
}

// Settle records the first settlement. A later one gets ErrClosed.
func (r *Recorder) Settle(s ConsumerStatus, cause error) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.settled {
		return fmt.Errorf("%w: already settled", ErrClosed)
	}
	r.settled, r.status, r.cause = true, s, cause
	return nil
}

// Replies returns the replies so far.
func (r *Recorder) Replies() []Message {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Clone(r.replies)
}

// Settlement returns what Settle was given, or Pending if it was not called.
func (r *Recorder) Settlement() (ConsumerStatus, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if !r.settled {
		return Pending, nil
	}
	return r.status, r.cause
}
