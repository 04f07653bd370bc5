package realm

import (
	"context"
	"fmt"
	"sync"

	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport/driver"
	"github.com/ferrymq/ferry/transport/realm/internal/ext"
)

// A part is the messages of a batch that share a Publish frame.
type part struct {
	start, end int
	call       *call // nil if no answer was asked for
}

var confirmations = sync.Pool{New: func() any { return newCall(nil) }}

// An outcome gathers the failures of a batch, and allocates only if it has any.
type outcome struct {
	size int
	errs []error
}

func (o *outcome) fail(start, end int, err error) {
	if o.errs == nil {
		o.errs = make([]error, o.size)
	}
	for i := start; i < end; i++ {
		o.errs[i] = err
	}
}

func (o *outcome) err() error {
	switch len(o.errs) {
	case 0:
		return nil
	case 1:
		return o.errs[0]
	}
	return &messaging.BatchError{Errs: o.errs}
}

// Send queues the whole batch, as the window allows, before it awaits any
// confirmation.
func (l *link) Send(ctx context.Context, b *driver.Batch) error {
	// A role that may not publish should hear so, whatever the mode.
	confirm := b.Mode == driver.Confirm || b.Mode == driver.NoConfirm && !l.welcome.MayPublish
	result := outcome{size: len(b.Messages)}
	parts := make([]part, 0, 4)
	for next := 0; next < len(b.Messages); {
		if size := len(b.Messages[next].Body); size > l.welcome.MaxBodySize {
			result.fail(next, next+1, ext.TooLarge(size, l.welcome.MaxBodySize))
			next++
			continue
		}
		p, err := l.sendPart(ctx, b, next, confirm)
		if err != nil {
			result.fail(next, len(b.Messages), err)
			break
		}
		if next = p.end; confirm {
			parts = append(parts, p)
		}
	}
	for _, p := range parts {
		l.awaitPart(ctx, p, &result)
	}
	return result.err()
}

// sendPart queues one frame of the messages from start on.
func (l *link) sendPart(ctx context.Context, b *driver.Batch, start int, confirm bool) (part, error) {
	if err := l.lockWithRoom(ctx); err != nil {
		return part{}, err
	}
	defer l.mu.Unlock()
	p, id := part{start: start, end: start}, uint64(0)
	if confirm {
		p.call = confirmations.Get().(*call)
		l.enrol(p.call)
		id = p.call.id
	}
	count, size := l.conn.Publish(id, b, start, l.welcome.MaxBodySize)
	p.end += count
	l.untaken += size
	return p, nil
}

// lockWithRoom takes l.mu once a Publish frame may be sent.
func (l *link) lockWithRoom(ctx context.Context) error {
	for l.Err() == nil {
		l.mu.Lock()
		if l.blocked == "" && l.untaken < l.welcome.Window {
			return nil
		}
		if l.eased == nil {
			l.eased = make(chan struct{})
		}
		eased, blocked := l.eased, l.blocked
		l.mu.Unlock()
		select {
		case <-eased:
		case <-l.Done():
		case <-ctx.Done():
			if blocked != "" {
				return fmt.Errorf("%w: %s: %w", messaging.ErrBlocked, blocked, ctx.Err())
			}
			return fmt.Errorf("wait for the server to take earlier messages: %w", ctx.Err())
		}
	}
	return l.down(ctx)
}

func (l *link) awaitPart(ctx context.Context, p part, result *outcome) {
	c := p.call
	if err := l.await(ctx, c); err != nil {
		result.fail(p.start, p.end, fmt.Errorf("%w: %w", messaging.ErrUnconfirmed, err))
		return
	}
	if c.failure != nil {
		result.fail(p.start, p.end, c.failure)
	}
	for _, r := range c.refusals {
		if i := p.start + r.Index; i < p.end {
			result.fail(i, i+1, &r.Err)
		} else {
			result.fail(p.start, p.end, errBadRefusal)
		}
	}
	c.failure, c.refusals = nil, nil
	confirmations.Put(c)
}

var errBadRefusal = fmt.Errorf("%w: %w: the server refused a message that was not sent", messaging.ErrUnconfirmed, ext.ErrProtocol)

func (l *link) Flush(ctx context.Context) error { return l.request(ctx, ext.TypeFlush, nil, nil) }

func (l *link) taken(f ext.Frame) error {
	var size ext.Number
	if err := f.Decode(&size); err != nil {
		return err
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.untaken -= int(min(uint64(size), uint64(l.untaken)))
	l.ease()
	return nil
}

func (l *link) block(f ext.Frame) error {
	var reason ext.Text
	if err := f.Decode(&reason); err != nil {
		return err
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.blocked = ext.Printable(string(reason))
	l.listener.Blocked(l.blocked)
	l.ease()
	return nil
}

func (l *link) ease() {
	if l.eased != nil {
		close(l.eased)
		l.eased = nil
	}
}
