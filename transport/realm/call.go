package realm

import (
	"context"
	"fmt"
	"time"

	"github.com/ferrymq/ferry/internal/record"
	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport/driver"
	"github.com/ferrymq/ferry/transport/realm/internal/ext"
)

// A call is a request that awaits its answer. The reader fills it in while it
// is in link.calls, under link.mu.
type call struct {
	id       uint64
	answered chan struct{} // gets one value

	result   ext.Body // what a Result is decoded into
	failure  *ext.Error
	refusals ext.Refusals
	letters  []messaging.DeadLetter
}

func newCall(result ext.Body) *call { return &call{answered: make(chan struct{}, 1), result: result} }

// enrol gives c its ID. The caller holds l.mu.
func (l *link) enrol(c *call) {
	l.lastID++
	c.id, l.calls[l.lastID] = l.lastID, c
}

func (l *link) answer(f ext.Frame) (err error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	c := l.calls[f.ID]
	if c == nil { // its caller gave up
		return nil
	}
	switch f.Type {
	case ext.TypeLetter:
		return c.addLetter(f)
	case ext.TypeRefused:
		err = f.Decode(&c.refusals)
	case ext.TypeFailure:
		c.failure = new(ext.Error)
		err = f.Decode(c.failure)
	default:
		err = f.Decode(c.result)
	}
	if err == nil {
		delete(l.calls, f.ID)
		c.answered <- struct{}{}
	}
	return err
}

func (c *call) addLetter(f ext.Frame) error {
	var letter ext.Letter
	if err := f.Decode(&letter); err != nil {
		return err
	}
	var in driver.Inbound
	if err := record.Decode([]byte(letter.Record), &in); err != nil {
		return errBadRecord
	}
	c.letters = append(c.letters, messaging.DeadLetter{
		Message: in.Message, From: in.From, Reason: letter.Reason, Attempts: letter.Attempts, At: time.Unix(0, letter.At),
	})
	return nil
}

var errBadRecord = fmt.Errorf("%w: the server sent a malformed message", ext.ErrProtocol)

// await returns nil once c has an answer of any kind. Either way, the reader
// is then done with c.
func (l *link) await(ctx context.Context, c *call) error {
	select {
	case <-c.answered:
		return nil
	case <-l.Done():
	case <-ctx.Done():
	}
	l.mu.Lock()
	_, unanswered := l.calls[c.id]
	delete(l.calls, c.id)
	l.mu.Unlock()
	if !unanswered {
		<-c.answered
		return nil
	}
	return l.down(ctx)
}

// roundTrip sends a request and waits for it to succeed. h, if not nil, gets
// the frames addressed to the request's ID from then on.
func (l *link) roundTrip(ctx context.Context, t ext.Type, body ext.Body, c *call, h handle) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	l.mu.Lock()
	if l.enrol(c); h != nil {
		l.handles[c.id] = h
	}
	l.mu.Unlock()
	l.conn.Send(t, c.id, body)
	if err := l.await(ctx, c); err != nil {
		return err
	}
	if c.failure != nil {
		return c.failure
	}
	return nil
}

func (l *link) request(ctx context.Context, t ext.Type, body, result ext.Body) error {
	return l.roundTrip(ctx, t, body, newCall(result), nil)
}

// open is request for one that makes a handle, whose ID it returns. The server
// takes requests in order, so a Release undoes one that it has yet to answer.
func (l *link) open(ctx context.Context, t ext.Type, body, result ext.Body, h handle) (uint64, error) {
	c := newCall(result)
	err := l.roundTrip(ctx, t, body, c, h)
	if err != nil && c.id != 0 {
		l.abandon(c.id)
	}
	return c.id, err
}

// abandon releases a handle without waiting.
func (l *link) abandon(id uint64) {
	l.forget(id)
	l.conn.Send(ext.TypeRelease, 0, new(ext.Number(id)))
}

// release gives up a handle even if ctx has ended, and waits if it has not.
func (l *link) release(ctx context.Context, id uint64) error {
	c := newCall(nil)
	l.forget(id)
	err := l.roundTrip(ctx, ext.TypeRelease, new(ext.Number(id)), c, nil)
	if c.id == 0 {
		l.abandon(id)
	}
	return err
}

func (l *link) forget(id uint64) {
	l.mu.Lock()
	defer l.mu.Unlock()
	delete(l.handles, id)
}
