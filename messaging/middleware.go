package messaging

import "context"

// Middleware wraps what a connection publishes, handles and calls. Any field
// may be nil. In a list, the first is outermost.
//
// The messages that Publish and Call see are copies with their IDs filled in,
// and may be changed; their Body and Headers are still the caller's, so
// replace those rather than write to them.
type Middleware struct {
	Publish func(at Endpoint, next PublishFunc) PublishFunc
	Handle  func(at Endpoint, next Handler) Handler
	Call    func(at Endpoint, next CallFunc) CallFunc
}

// PublishFunc has the form of Publisher.Publish.
type PublishFunc func(ctx context.Context, msgs ...Message) error

// CallFunc has the form of RPC.Call.
type CallFunc func(ctx context.Context, req Message) (Message, error)

// An Endpoint describes the publisher, subscription or RPC client that
// Middleware wraps.
type Endpoint struct {
	System string // the kind of broker: "memory", "rabbitmq", "realm", …
	Name   string // the publisher's, consumer's or RPC client's Name
	// A subscription's queue, topic pattern and group.
	Queue, Topic, Group string
}
