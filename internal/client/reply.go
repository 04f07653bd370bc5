package client

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/ferrymq/ferry/internal/validate"
	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport/driver"
)

// A request is the way back to whoever sent a message with a ReplyTo. A nil
// one stands for a message with none.
type request struct {
	conn                   *connection
	replyTo, correlationID string
	call                   bool
	deadline               time.Time   // the caller's, if it is known
	answered               atomic.Bool // a call takes one answer
}

func newRequest(c *connection, in *driver.Inbound) *request {
	if in.ReplyTo == "" {
		return nil
	}
	r := &request{conn: c, replyTo: in.ReplyTo, correlationID: in.CorrelationID, call: in.Call}
	if in.TTL == 0 { // otherwise the request may expire while its caller still waits
		r.deadline = in.Expires
	}
	return r
}

func (r *request) isCall() bool { return r != nil && r.call }

func (r *request) reply(ctx context.Context, m messaging.Message) error {
	if r == nil {
		return failure("reply", "", validate.Errorf("the message has no ReplyTo"))
	}
	return r.answer(ctx, m, nil)
}

func (r *request) answer(ctx context.Context, m messaging.Message, remote *messaging.RemoteError) error {
	// The address is replaced, so that a request can be sent back as its own reply.
	m.Topic, m.Queue, m.Exchange, m.RoutingKey = "", r.replyTo, "", ""
	m.CorrelationID = r.correlationID
	if m.ReplyTo == r.replyTo {
		m.ReplyTo = ""
	}
	s := sender{conn: r.conn, owner: r.conn.life, op: "reply", maxAttempts: defaultPublishAttempts}
	if r.call {
		if r.answered.Swap(true) {
			return failure("reply", r.replyTo, fmt.Errorf("%w: the call has been answered", messaging.ErrClosed))
		}
		s.mode = driver.Reply
	}
	err := s.send(ctx, []messaging.Message{m}, remote)
	if err != nil {
		r.answered.Store(false)
	}
	return err
}

// conclude answers a call that its handler has not: with an empty reply for an
// Ack, and otherwise with the failure.
func (r *request) conclude(ctx context.Context, status messaging.ConsumerStatus, cause error) {
	if r.answered.Load() {
		return
	}
	if !r.deadline.IsZero() {
		var cancel context.CancelFunc
		ctx, cancel = context.WithDeadline(ctx, r.deadline)
		defer cancel()
	}
	if err := r.answer(ctx, messaging.Message{}, remoteError(status, cause)); err != nil && ctx.Err() == nil {
		r.conn.events.report(messaging.Event{Kind: messaging.EventWarning, Err: err})
	}
}

// remoteError is how a caller hears of a handler's result: nil for success.
func remoteError(status messaging.ConsumerStatus, cause error) *messaging.RemoteError {
	if cause == nil && status == messaging.Ack {
		return nil
	}
	if remote, ok := errors.AsType[*messaging.RemoteError](cause); ok && remote != nil {
		return &messaging.RemoteError{Code: truncate(remote.Code, messaging.MaxNameSize), Message: truncate(remote.Message, driver.MaxReasonSize)}
	}
	code := "error"
	if _, ok := errors.AsType[*panicError](cause); ok {
		code = "panic"
	} else if errors.Is(cause, errAckTimeout) {
		code = "timeout"
	} else if cause == nil {
		code = "rejected"
	}
	return &messaging.RemoteError{Code: code, Message: reason(cause, "the handler returned "+status.String())}
}
