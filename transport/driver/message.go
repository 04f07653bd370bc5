package driver

import (
	"strings"
	"time"

	"github.com/ferrymq/ferry/messaging"
)

// A Batch is the messages of one Send.
type Batch struct {
	Messages []Outbound
	From     string // the publisher's Name
	Mode     Mode
	// Mandatory makes a Topic or Exchange message that reaches no queue a
	// messaging.ErrNoRoute, as a confirmed Queue message always is.
	Mandatory bool
}

// A Mode says what Send waits for.
type Mode uint8

// The modes of a Batch.
const (
	// Confirm waits until every queue that a message reaches has it, on disk
	// where the queue is durable.
	Confirm Mode = iota
	// NoConfirm waits only for room in a bounded buffer.
	NoConfirm
	// Reply is NoConfirm for the answers to calls. An Ack that follows on the
	// same link must not take effect unless the broker got the answer.
	Reply
)

// An Envelope is what travels with a message for Ferry's own use. It survives
// retries.
type Envelope struct {
	// Expires is when the message is discarded; never if zero. A dead letter
	// does not expire, and its replay has no Expires and no TTL.
	Expires time.Time
	// Call marks an RPC request.
	Call bool
	// Failure marks the answer to a call that failed.
	Failure *messaging.RemoteError
}

// An Outbound is a message to send. Its ID is set.
type Outbound struct {
	messaging.Message
	Envelope
}

// An Inbound is a received message, with the TTL that it was published with.
// The driver leaves Responder alone. The receiver owns Body, Headers and
// Native and may change them, so a retry or a dead letter must be made from
// another copy.
type Inbound struct {
	messaging.Delivery
	Envelope
}

// ReservedHeader reports whether a header is Ferry's or the broker's own. Such
// a header cannot be published, so a driver keeps it out of Inbound.Headers.
func ReservedHeader(name string) bool {
	switch name {
	case "CC", "BCC", "x-death", "x-delivery-count", "x-acquired-count":
		return true
	}
	return strings.HasPrefix(name, HeaderPrefix)
}

// HeaderPrefix begins the names of the headers that a driver may use itself.
const HeaderPrefix = "ferry-"
