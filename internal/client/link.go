package client

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ferrymq/ferry/internal/dial"
	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport/driver"
)

const (
	// restoreLimit is how long a new link is kept from callers while
	// resources are set up on it. One that hangs must not stop the others.
	restoreLimit = 5 * time.Second
	// stableAfter is how long a link or a resource must last for its loss to
	// count as a new fault, with a fresh backoff.
	stableAfter = time.Second
)

var errRestoring = errors.New("reconnected, and still restoring")

// A link is a driver's link with the client's view of it.
type link struct {
	driver.Link
	conn    *connection
	done    <-chan struct{}
	ready   atomic.Bool // resources have had their turn, so callers may use it
	blocked atomic.Pointer[error]
	closing sync.Once

	unrestored map[*resource]struct{} // guarded by conn.mu
}

// Blocked implements driver.LinkListener.
func (l *link) Blocked(reason string) {
	event, state := messaging.Event{Kind: messaging.EventUnblocked}, (*error)(nil)
	if reason != "" {
		event = messaging.Event{Kind: messaging.EventBlocked, Err: fmt.Errorf("%w: %s", messaging.ErrBlocked, reason)}
		state = &event.Err
	}
	if was := l.blocked.Swap(state); (was == nil) != (state == nil) {
		l.conn.events.post(event)
		l.conn.changed.broadcast()
	}
}

// Warn implements driver.LinkListener.
func (l *link) Warn(err error) {
	l.conn.events.post(messaging.Event{Kind: messaging.EventWarning, Err: err})
}

func (l *link) lost() bool { return isClosed(l.done) }

// loss says why the link ended.
func (l *link) loss() error {
	if err := l.Err(); err != nil && !errors.Is(err, driver.ErrLinkDown) {
		// As text: a cause such as ErrClosed must not pass for the caller's own error.
		return fmt.Errorf("%w: %s", driver.ErrLinkDown, err.Error())
	}
	return cmp.Or(l.Err(), driver.ErrLinkDown)
}

func (l *link) blockage() error {
	if err := l.blocked.Load(); err != nil {
		return *err
	}
	return nil
}

// unlessLost drops the error of a cleanup that the link's end made needless.
func (l *link) unlessLost(err error) error {
	if l.lost() {
		return nil
	}
	return err
}

func (l *link) close(ctx context.Context) (err error) {
	l.closing.Do(func() {
		wasLost := l.lost()
		if closeErr := l.Close(ctx); !wasLost && !errors.Is(closeErr, driver.ErrLinkDown) {
			err = closeErr
		}
	})
	return err
}

func (l *link) open() {
	if !l.ready.Swap(true) {
		l.conn.changed.broadcast()
	}
}

// isPermanent reports whether trying to connect again cannot help.
func isPermanent(err error) bool {
	return errors.Is(err, messaging.ErrUnauthorized) || errors.Is(err, messaging.ErrInvalid) ||
		errors.Is(err, messaging.ErrNotFound) || errors.Is(err, messaging.ErrUnsupported)
}

// connect tries until it has a link, ctx ends or giveUp accepts an error.
func (c *connection) connect(ctx context.Context, giveUp func(error) bool) (*link, error) {
	pause := backoff{next: 50 * time.Millisecond, limit: 3 * time.Second}
	var last error
	for ctx.Err() == nil {
		l, err := c.dial(ctx)
		if err == nil || giveUp(err) {
			return l, err
		}
		if dial.CutShort(ctx) != nil {
			last = cmp.Or(last, err) // an attempt that ran its course says more
			break
		}
		last = err
		c.setOutage(err)
		c.events.report(messaging.Event{Kind: messaging.EventConnectFailed, Err: err})
		pause.wait(ctx, nil)
	}
	return nil, because(ctx.Err(), last)
}

func (c *connection) dial(ctx context.Context) (*link, error) {
	ctx, cancel := context.WithTimeout(ctx, c.info.ConnectTimeout)
	defer cancel()
	l := &link{conn: c}
	live, err := c.connector.Connect(ctx, l)
	if err != nil {
		return nil, err
	}
	l.Link, l.done = live, live.Done()
	return l, nil
}

func (c *connection) setOutage(err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.outage = err
}

// adopt makes l the connection's link. Callers get it once every resource has
// tried it, so that what they publish finds their own subscriptions.
func (c *connection) adopt(l *link) {
	c.mu.Lock()
	c.outage = nil
	l.unrestored = maps.Clone(c.resources)
	maps.DeleteFunc(l.unrestored, func(r *resource, _ struct{}) bool { return r.abandoned })
	l.ready.Store(len(l.unrestored) == 0)
	c.link.Store(l)
	c.mu.Unlock()
	c.changed.broadcast()
	c.events.report(messaging.Event{Kind: messaging.EventConnected})
}

// replaceLostLinks reconnects until the connection's life ends. It leaves the
// last link for Close.
func (c *connection) replaceLostLinks() {
	fresh := backoff{next: 5 * time.Millisecond, limit: 500 * time.Millisecond}
	for pause := fresh; ; {
		l, since := c.link.Load(), time.Now()
		overdue := time.AfterFunc(restoreLimit, l.open)
		select {
		case <-l.done:
		case <-c.life.Done():
		}
		overdue.Stop()
		if c.life.Err() != nil {
			return
		}
		c.events.report(messaging.Event{Kind: messaging.EventDisconnected, Err: l.loss()})
		_ = l.close(c.life) // it has ended: there is nothing to flush

		if time.Since(since) > stableAfter {
			pause = fresh
		}
		pause.wait(c.life, nil)
		next, err := c.connect(c.life, func(error) bool { return false })
		if err != nil {
			return
		}
		c.adopt(next)
	}
}

// unavailable says why callers cannot use l, if they cannot.
func (c *connection) unavailable(l *link) error {
	switch {
	case l.lost():
		c.mu.Lock()
		outage := c.outage
		c.mu.Unlock()
		if outage != nil {
			return fmt.Errorf("%w, and reconnecting fails: %w", driver.ErrLinkDown, outage)
		}
		return l.loss()
	case !l.ready.Load():
		return errRestoring
	}
	return nil
}

// unwritable says why nothing can be published on l, if nothing can.
func (c *connection) unwritable(l *link) error {
	if err := c.unavailable(l); err != nil {
		return err
	}
	return l.blockage()
}

// awaitLink waits for a link against which obstacle has nothing. It gives up
// with ErrClosed when owner ends.
func (c *connection) awaitLink(ctx, owner context.Context, obstacle func(*link) error) (*link, error) {
	if l := c.link.Load(); obstacle(l) == nil {
		return l, nil
	}
	for {
		changed := c.changed.next()
		l := c.link.Load()
		if obstacle(l) == nil {
			return l, nil
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return nil, because(ended(ctx), obstacle(l))
		case <-owner.Done():
			return nil, because(messaging.ErrClosed, obstacle(l))
		}
	}
}

// withLink runs f, which must be safe to repeat, on one link after another
// until one outlasts it.
func (c *connection) withLink(ctx context.Context, f func(*link) error) error {
	for {
		l, err := c.awaitLink(ctx, c.life, c.unavailable)
		if err != nil {
			return err
		}
		if err := f(l); err == nil || !l.lost() {
			return err
		}
	}
}

// because joins the end of a wait to what it was waiting out, if that is known.
func because(end, obstacle error) error {
	if obstacle == nil {
		return end
	}
	if errors.Is(obstacle, end) {
		return obstacle
	}
	return fmt.Errorf("%w: %w", end, obstacle)
}
