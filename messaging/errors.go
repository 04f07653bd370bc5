package messaging

import (
	"errors"
	"fmt"
)

// Errors to test for with errors.Is. They come wrapped with the operation and
// its cause.
var (
	// ErrClosed reports use after Close, or a settlement that came too late.
	ErrClosed = errors.New("closed")
	// ErrNoRoute reports a message that reached no queue.
	ErrNoRoute = errors.New("no route")
	// ErrNotFound reports a missing queue or exchange.
	ErrNotFound = errors.New("not found")
	// ErrNameTaken reports a consumer name, or an exclusive queue, that is
	// another's.
	ErrNameTaken = errors.New("name taken")
	// ErrInvalid reports a bad URL, configuration or message.
	ErrInvalid = errors.New("invalid")
	// ErrUnauthorized reports bad credentials or a missing right.
	ErrUnauthorized = errors.New("unauthorized")
	// ErrUnconfirmed reports a message that may or may not have been delivered.
	ErrUnconfirmed = errors.New("unconfirmed")
	// ErrBlocked reports a broker that takes no publishes for now, being
	// short of memory or disk.
	ErrBlocked = errors.New("blocked by the broker")
	// ErrEmpty reports a queue with no ready message.
	ErrEmpty = errors.New("queue is empty")
	// ErrUnsupported reports a feature that the transport lacks.
	ErrUnsupported = errors.ErrUnsupported
)

// A BatchError is the outcome of publishing several messages, not all of
// which succeeded. errors.Is looks at each failure.
type BatchError struct {
	Errs []error // by position; nil where the message succeeded
}

func (e *BatchError) Error() string {
	for i, err := range e.Errs {
		if err != nil {
			return fmt.Sprintf("%d of %d messages failed; the first is at index %d: %v", len(e.Unwrap()), len(e.Errs), i, err)
		}
	}
	return "no message failed"
}

// Unwrap returns the failures.
func (e *BatchError) Unwrap() []error {
	var failures []error
	for _, err := range e.Errs {
		if err != nil {
			failures = append(failures, err)
		}
	}
	return failures
}

// A RemoteError is the failure of the handler that served a call. A handler
// may return one to choose the Code. Otherwise the Code is "error", "panic",
// "timeout" (its AckTimeout), "rejected" (Requeue or Drop with no error) or
// "bad_request" (a body that Serve could not decode).
type RemoteError struct{ Code, Message string }

func (e *RemoteError) Error() string { return fmt.Sprintf("remote error %q: %q", e.Code, e.Message) }
