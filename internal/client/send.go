package client

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"github.com/google/uuid"

	"github.com/ferrymq/ferry/internal/validate"
	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport/driver"
)

// A sender sends messages across outages, for a publisher or a reply.
type sender struct {
	conn        *connection
	owner       context.Context // its end gives ErrClosed to the sends that wait
	op          string
	from        string
	mode        driver.Mode
	mandatory   bool
	maxAttempts int
}

// A sending is the state of one send. It is pooled, so that a send that
// succeeds allocates nothing of its own.
type sending struct {
	batch    driver.Batch // the messages still to send
	progress []progress   // of each of them
	timeout  *lazyTimeout
	errs     []error // by the caller's positions; nil while all is well
	total    int
}

type progress struct {
	position   int
	doubt      error // the last ErrUnconfirmed, after which no failure is a refusal
	attempts   int   // sends that ended in doubt
	redeclared bool
}

var sendings = sync.Pool{New: func() any { return new(sending) }}

// maxPooledBatch keeps one huge batch from pinning its memory in the pool.
const maxPooledBatch = 4096

// newID returns a version 4 UUID. The runtime's generator is ChaCha8 seeded by
// the system, and takes no lock.
func newID() string {
	var id uuid.UUID
	binary.LittleEndian.PutUint64(id[:8], rand.Uint64())
	binary.LittleEndian.PutUint64(id[8:], rand.Uint64())
	id[6], id[8] = id[6]&0x0f|0x40, id[8]&0x3f|0x80
	return id.String()
}

func identify(m *messaging.Message) {
	if m.ID == "" {
		m.ID = newID()
	}
}

// prepare checks the message in out, and gives it its ID and expiry.
func (c *connection) prepare(out *driver.Outbound) error {
	if err := validate.Message(&out.Message); err != nil {
		return err
	}
	if out.Exchange != "" && c.info.Lacks&driver.Exchanges != 0 {
		return c.unsupported("exchanges")
	}
	if out.Native != nil && c.info.Lacks&driver.Native != 0 {
		return c.unsupported("Message.Native")
	}
	identify(&out.Message)
	if out.TTL > 0 {
		out.Expires = time.Now().Add(out.TTL)
	}
	return nil
}

func addressOf(m *messaging.Message) string { return cmp.Or(m.Topic, m.Queue, m.Exchange) }

// send sends msgs, each marked with remote if that is not nil.
func (s *sender) send(ctx context.Context, msgs []messaging.Message, remote *messaging.RemoteError) error {
	if err := ctx.Err(); err != nil {
		return s.refuse(msgs, err)
	}
	work, _ := sendings.Get().(*sending)
	defer work.recycle()
	work.total = len(msgs)
	work.batch = driver.Batch{Messages: slices.Grow(work.batch.Messages, len(msgs)), From: s.from, Mode: s.mode, Mandatory: s.mandatory}
	for i := range msgs {
		n := len(work.batch.Messages)
		out := &work.batch.Messages[:n+1][n]
		out.Message, out.Failure = msgs[i], remote
		if err := s.conn.prepare(out); err != nil {
			work.fail(progress{position: i}, err)
			continue
		}
		work.batch.Messages = work.batch.Messages[:n+1]
		work.progress = append(work.progress, progress{position: i})
	}
	s.transmit(work.bound(ctx), work)
	return s.outcome(msgs, work.errs)
}

// transmit sends the batch until each message has succeeded or failed.
func (s *sender) transmit(ctx context.Context, work *sending) {
	pause := backoff{next: 20 * time.Millisecond, limit: time.Second}
	for len(work.progress) > 0 {
		l, err := s.conn.awaitLink(ctx, s.owner, s.conn.unwritable)
		if err != nil {
			work.failRest(func(int) error { return err })
			return
		}
		if err = l.Send(ctx, &work.batch); err == nil {
			return
		}
		causes := s.sift(ctx, l, work, err)
		if len(causes) > 0 {
			pause.wait(ctx, l.done)
		}
		if end := cmp.Or(ctx.Err(), closedIfEnded(s.owner)); end != nil {
			work.failRest(func(i int) error { return because(end, blamingBlockage(l, causes[i])) })
			return
		}
	}
}

// sift takes from the batch the messages that err settles, and returns why
// each of the others has to be sent again.
func (s *sender) sift(ctx context.Context, l *link, work *sending, err error) (causes []error) {
	msgs := work.batch.Messages
	errs := errorsByPosition(err, len(msgs))
	// A message cannot follow a later one to the same address: it would be out of order.
	type address struct{ topic, queue, exchange, key string }
	addressAt := func(i int) address {
		return address{msgs[i].Topic, msgs[i].Queue, msgs[i].Exchange, msgs[i].RoutingKey}
	}
	lastDelivered := map[address]int{}
	for i, err := range errs {
		if err == nil {
			lastDelivered[addressAt(i)] = i
		}
	}
	redeclared := map[string]bool{}
	for i, err := range errs {
		if err == nil {
			continue
		}
		p, exchange, again := work.progress[i], msgs[i].Exchange, false
		switch {
		case errors.Is(err, messaging.ErrUnconfirmed):
			p.doubt, p.attempts = err, p.attempts+1
			again = p.attempts != s.maxAttempts && s.mode != driver.NoConfirm
		case errors.Is(err, driver.ErrLinkDown), errors.Is(err, messaging.ErrBlocked):
			again = true
		case errors.Is(err, messaging.ErrNotFound) && exchange != "" && !p.redeclared:
			if _, tried := redeclared[exchange]; !tried {
				redeclared[exchange] = s.conn.redeclare(ctx, l, exchange)
			}
			p.redeclared, again = true, redeclared[exchange]
		}
		if !again || lastDelivered[addressAt(i)] > i {
			if ctx.Err() != nil {
				err = blamingBlockage(l, err)
			}
			work.fail(p, err)
			continue
		}
		msgs[len(causes)], work.progress[len(causes)] = msgs[i], p
		causes = append(causes, err)
	}
	work.batch.Messages, work.progress = msgs[:len(causes)], work.progress[:len(causes)]
	return causes
}

// errorsByPosition spreads the error of a Send over its n messages.
func errorsByPosition(err error, n int) []error {
	if batch, ok := errors.AsType[*messaging.BatchError](err); ok && len(batch.Errs) == n {
		return batch.Errs
	}
	return slices.Repeat([]error{err}, n)
}

// blamingBlockage adds ErrBlocked to the error of a send that ran out of time
// on a blocked link.
func blamingBlockage(l *link, err error) error {
	if errors.Is(err, messaging.ErrBlocked) {
		return err
	}
	return because(err, l.blockage())
}

// refuse fails every message with err.
func (s *sender) refuse(msgs []messaging.Message, err error) error {
	if len(msgs) == 0 {
		return failure(s.op, "", err)
	}
	return s.outcome(msgs, errorsByPosition(err, len(msgs)))
}

// outcome makes the caller's error from one for each message, or from none.
func (s *sender) outcome(msgs []messaging.Message, errs []error) error {
	for i, err := range errs {
		errs[i] = failure(s.op, addressOf(&msgs[i]), err)
	}
	switch len(errs) {
	case 0:
		return nil
	case 1:
		return errs[0]
	}
	return &messaging.BatchError{Errs: errs}
}

func (w *sending) fail(p progress, err error) {
	if w.errs == nil {
		w.errs = make([]error, w.total)
	}
	if !errors.Is(err, messaging.ErrUnconfirmed) {
		err = because(err, p.doubt)
	}
	w.errs[p.position] = err
}

func (w *sending) failRest(cause func(i int) error) {
	for i, p := range w.progress {
		w.fail(p, cause(i))
	}
}

// bound gives ctx the default timeout if it has no deadline.
func (w *sending) bound(ctx context.Context) context.Context {
	if _, ok := ctx.Deadline(); ok {
		return ctx
	}
	if w.timeout == nil {
		w.timeout = new(lazyTimeout)
	}
	w.timeout.parent = ctx
	return w.timeout
}

func (w *sending) recycle() {
	if t := w.timeout; t != nil && t.armed.Load() {
		t.cancel()
		w.timeout = nil
	} else if t != nil {
		t.parent = nil
	}
	if w.total > maxPooledBatch {
		return
	}
	clear(w.batch.Messages[:w.total])
	w.batch.Messages, w.progress, w.errs = w.batch.Messages[:0], w.progress[:0], nil
	sendings.Put(w)
}
