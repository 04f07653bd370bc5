package messaging

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
)

// A Codec turns values into bodies and back.
type Codec interface {
	ContentType() string
	Marshal(v any) ([]byte, error)
	Unmarshal(body []byte, v any) error
}

// JSON is the Codec of Publish, Handle, Serve and Call.
var JSON Codec = jsonCodec{}

type jsonCodec struct{}

func (jsonCodec) ContentType() string                { return "application/json" }
func (jsonCodec) Marshal(v any) ([]byte, error)      { return json.Marshal(v) }
func (jsonCodec) Unmarshal(body []byte, v any) error { return json.Unmarshal(body, v) }

// Permanent marks err as one that a retry cannot cure. From a function given
// to Handle or Serve it means Drop. Permanent(nil) is nil.
func Permanent(err error) error {
	if err == nil {
		return nil
	}
	return permanentError{err}
}

type permanentError struct{ error }

func (e permanentError) Unwrap() error { return e.error }

// Publish publishes m with v, as JSON, for its body.
func Publish[T any](ctx context.Context, p Publisher, m Message, v T) error {
	return PublishWith(ctx, JSON, p, m, v)
}

// PublishWith is Publish with another Codec.
func PublishWith[T any](ctx context.Context, c Codec, p Publisher, m Message, v T) error {
	if err := encode(c, &m, v); err != nil {
		return err
	}
	return p.Publish(ctx, m)
}

// Handle returns a Handler that decodes each body from JSON and passes it to
// f. Nil from f is Ack and an error is Requeue; a Permanent error, or a body
// that does not decode, is Drop.
func Handle[T any](f func(ctx context.Context, v T, d *Delivery) error) Handler {
	return HandleWith(JSON, f)
}

// HandleWith is Handle with another Codec.
func HandleWith[T any](c Codec, f func(ctx context.Context, v T, d *Delivery) error) Handler {
	return func(ctx context.Context, d *Delivery) (ConsumerStatus, error) {
		v, err := decode[T](c, d.Body)
		if err != nil {
			return Drop, badRequestError{err}
		}
		err = f(ctx, v, d)
		if err == nil {
			return Ack, nil
		}
		if _, ok := errors.AsType[permanentError](err); ok {
			return Drop, err
		}
		return Requeue, err
	}
}

// badRequestError is a body that did not decode. A caller sees it as a
// RemoteError with a code of its own.
type badRequestError struct{ error }

func (e badRequestError) Unwrap() []error {
	return []error{e.error, &RemoteError{Code: "bad_request", Message: e.Error()}}
}

// Serve returns a Handler that answers each JSON request with f's result.
// An error from f reaches the caller as a *RemoteError.
func Serve[Req, Resp any](f func(ctx context.Context, req Req, d *Delivery) (Resp, error)) Handler {
	return ServeWith(JSON, f)
}

// ServeWith is Serve with another Codec.
func ServeWith[Req, Resp any](c Codec, f func(ctx context.Context, req Req, d *Delivery) (Resp, error)) Handler {
	return HandleWith(c, func(ctx context.Context, req Req, d *Delivery) error {
		resp, err := f(ctx, req, d)
		if err != nil {
			return err
		}
		var reply Message
		if err := encode(c, &reply, resp); err != nil {
			return Permanent(err)
		}
		err = d.Reply(ctx, reply)
		if errors.Is(err, ErrInvalid) || errors.Is(err, ErrNoRoute) {
			return Permanent(err) // running f again would find nobody to answer either
		}
		return err
	})
}

// Call sends m with req, as JSON, for its body, and decodes the reply. An
// empty reply is the zero Resp.
func Call[Resp, Req any](ctx context.Context, r RPC, m Message, req Req) (Resp, error) {
	return CallWith[Resp](ctx, JSON, r, m, req)
}

// CallWith is Call with another Codec.
func CallWith[Resp, Req any](ctx context.Context, c Codec, r RPC, m Message, req Req) (Resp, error) {
	var none Resp
	if err := encode(c, &m, req); err != nil {
		return none, err
	}
	reply, err := r.Call(ctx, m)
	if err != nil || len(reply.Body) == 0 {
		return none, err
	}
	return decode[Resp](c, reply.Body)
}

func encode(c Codec, m *Message, v any) error {
	body, err := c.Marshal(v)
	if err != nil {
		return fmt.Errorf("messaging: %w: encode %T as %s: %w", ErrInvalid, v, c.ContentType(), err)
	}
	m.Body = body
	if m.ContentType == "" {
		m.ContentType = c.ContentType()
	}
	return nil
}

func decode[T any](c Codec, body []byte) (T, error) {
	var v T
	if err := c.Unmarshal(body, &v); err != nil {
		var none T
		return none, fmt.Errorf("messaging: %w: decode %s into %T: %w", ErrInvalid, c.ContentType(), v, err)
	}
	return v, nil
}
