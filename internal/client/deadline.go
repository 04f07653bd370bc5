package client

import (
	"context"
	"errors"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"time"
)

// defaultTimeout bounds a call whose context has no deadline.
const defaultTimeout = 30 * time.Second

func withDefaultTimeout(ctx context.Context, timeout time.Duration) (context.Context, context.CancelFunc) {
	if _, ok := ctx.Deadline(); ok {
		return context.WithCancel(ctx)
	}
	return context.WithTimeout(ctx, timeout)
}

// ended is the error of a context that is done. One that was cancelled because
// a deadline passed, as a shutdown's is, reports that deadline.
func ended(ctx context.Context) error {
	if errors.Is(context.Cause(ctx), context.DeadlineExceeded) {
		return context.DeadlineExceeded
	}
	return ctx.Err()
}

// A lazyTimeout is a context with the default timeout, whose timer starts only
// when somebody is about to wait. A publish that never waits pays for none.
type lazyTimeout struct {
	parent context.Context
	once   sync.Once
	armed  atomic.Bool
	timed  context.Context
	cancel context.CancelFunc
}

func (c *lazyTimeout) arm() context.Context {
	c.once.Do(func() {
		c.timed, c.cancel = context.WithTimeout(c.parent, defaultTimeout)
		c.armed.Store(true)
	})
	return c.timed
}

func (c *lazyTimeout) current() context.Context {
	if c.armed.Load() {
		return c.timed
	}
	return c.parent
}

func (c *lazyTimeout) Deadline() (time.Time, bool) { return c.arm().Deadline() }
func (c *lazyTimeout) Done() <-chan struct{}       { return c.arm().Done() }
func (c *lazyTimeout) Err() error                  { return c.current().Err() }
func (c *lazyTimeout) Value(key any) any           { return c.current().Value(key) }

// A backoff is a pause that doubles up to a limit, with jitter.
type backoff struct{ next, limit time.Duration }

// wait pauses, unless ctx ends or cut is closed first.
func (b *backoff) wait(ctx context.Context, cut <-chan struct{}) {
	timer := time.NewTimer(b.next/2 + rand.N(b.next/2))
	defer timer.Stop()
	b.next = min(2*b.next, b.limit)
	select {
	case <-timer.C:
	case <-ctx.Done():
	case <-cut:
	}
}
