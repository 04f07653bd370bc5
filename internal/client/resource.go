package client

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/ferrymq/ferry/messaging"
)

// A resource is something that lives on a link and must be set up again on the
// next: a name, a topology, a watch or a stream.
type resource struct {
	label string
	needs *resource // comes first on each link; may be nil
	// setUp makes it on h.link, and sets h.undo if it leaves anything to undo.
	setUp func(ctx context.Context, h *hold) error
	// failed hears of each loss and each failure to restore, and says whether
	// to go on trying.
	failed func(err error, restoring bool) (again bool)

	conn    *connection
	cancel  context.CancelFunc
	stopped chan struct{}
	changed signal // hold or abandoned

	// Guarded by conn.mu.
	hold      *hold // nil while it is not set up
	fault     error
	abandoned bool
}

// A hold is a resource as set up on one link.
type hold struct {
	link     *link
	ended    chan error
	undo     func(context.Context) error
	declared messaging.Topology
}

// Ended reports that the broker took the resource away on a live link.
func (h *hold) Ended(err error) {
	select {
	case h.ended <- cmp.Or(err, errors.New("ended by the broker")):
	default:
	}
}

// awaitLoss returns why the hold was lost, or nil if stop comes first.
func (h *hold) awaitLoss(stop <-chan struct{}) error {
	select {
	case <-h.link.done:
		return h.link.loss()
	case err := <-h.ended:
		return err
	case <-stop:
		return nil
	}
}

// release undoes the hold. It does nothing on a nil one.
func (h *hold) release(ctx context.Context) error {
	if h == nil || h.undo == nil {
		return nil
	}
	return h.link.unlessLost(h.undo(ctx))
}

// keep sets r up, and then keeps it up until stop is called.
func (c *connection) keep(ctx context.Context, r *resource) error {
	r.conn = c
	var h *hold
	err := c.withLink(ctx, func(l *link) (err error) {
		h, err = r.setUpOn(ctx, l)
		return err
	})
	if err != nil {
		return err
	}
	life, cancel := context.WithCancel(c.life)
	r.cancel, r.stopped = cancel, make(chan struct{})
	c.mu.Lock()
	r.hold = h
	c.resources[r] = struct{}{}
	c.mu.Unlock()
	go r.maintain(life, h)
	return nil
}

func (r *resource) setUpOn(ctx context.Context, l *link) (*hold, error) {
	if r.needs != nil {
		if err := r.needs.await(ctx, l); err != nil {
			return nil, err
		}
	}
	h := &hold{link: l, ended: make(chan error, 1)}
	return h, r.setUp(ctx, h)
}

func (r *resource) maintain(life context.Context, h *hold) {
	defer close(r.stopped)
	fresh := backoff{next: 10 * time.Millisecond, limit: 2 * time.Second}
	for pause := fresh; h != nil; {
		since := time.Now()
		cause := h.awaitLoss(life.Done())
		if cause == nil {
			return
		}
		r.record(nil, cause)
		ctx, cancel := context.WithTimeout(life, defaultTimeout)
		_ = h.release(ctx) // what it cannot flush, the broker delivers again
		cancel()
		if !r.failed(cause, false) {
			r.abandon()
			return
		}
		if h.link.lost() || time.Since(since) > stableAfter {
			pause = fresh
		}
		pause.wait(life, h.link.done)
		h = r.restore(life, &pause)
	}
}

// restore tries to set r up again until it succeeds, is abandoned or life ends.
func (r *resource) restore(life context.Context, pause *backoff) *hold {
	for {
		l, err := r.conn.awaitLink(life, life, func(l *link) error {
			if l.lost() {
				return errRestoring
			}
			return nil
		})
		if err != nil {
			return nil
		}
		h, err := r.restoreOn(life, l)
		switch {
		case err == nil:
			r.record(h, nil)
			r.tried(l)
			return h
		case life.Err() != nil:
			return nil
		case l.lost():
			continue
		}
		r.record(nil, err)
		r.tried(l)
		if !r.failed(err, true) {
			r.abandon()
			return nil
		}
		pause.wait(life, l.done)
	}
}

func (r *resource) restoreOn(life context.Context, l *link) (*hold, error) {
	if r.needs != nil { // before taking a slot, which the other may be waiting for
		if err := r.needs.await(life, l); err != nil {
			return nil, err
		}
	}
	select {
	case r.conn.restoring <- struct{}{}:
		defer func() { <-r.conn.restoring }()
	case <-life.Done():
		return nil, life.Err()
	}
	ctx, cancel := context.WithTimeout(life, defaultTimeout)
	defer cancel()
	return r.setUpOn(ctx, l)
}

func (r *resource) record(h *hold, fault error) {
	r.conn.mu.Lock()
	r.hold, r.fault = h, fault
	r.conn.mu.Unlock()
	r.changed.broadcast()
}

func (r *resource) abandon() {
	r.conn.mu.Lock()
	r.abandoned = true
	r.conn.mu.Unlock()
	r.changed.broadcast()
	r.tried(r.conn.link.Load())
}

// tried stops l from waiting for r.
func (r *resource) tried(l *link) {
	r.conn.mu.Lock()
	delete(l.unrestored, r)
	last := len(l.unrestored) == 0
	r.conn.mu.Unlock()
	if last {
		l.open()
	}
}

// await waits until r is set up on l.
func (r *resource) await(ctx context.Context, l *link) error {
	for {
		changed := r.changed.next()
		r.conn.mu.Lock()
		h, fault, abandoned := r.hold, r.fault, r.abandoned
		r.conn.mu.Unlock()
		switch {
		case abandoned:
			return fault
		case h != nil && h.link == l:
			return nil
		}
		select {
		case <-changed:
		case <-l.done:
			return l.loss()
		case <-ctx.Done():
			return because(ended(ctx), fault)
		}
	}
}

// health says why r is not set up on l. The caller holds conn.mu.
func (r *resource) health(l *link) error {
	if r.hold != nil && r.hold.link == l {
		return nil
	}
	return fmt.Errorf("%s: %w", r.label, cmp.Or(r.fault, errRestoring))
}

// stop ends the upkeep and returns the hold, if any, for the caller to
// release. It does nothing on a nil resource.
func (r *resource) stop() *hold {
	if r == nil {
		return nil
	}
	r.cancel()
	<-r.stopped
	r.conn.mu.Lock()
	h := r.hold
	r.hold, r.fault = nil, messaging.ErrClosed
	delete(r.conn.resources, r)
	r.conn.mu.Unlock()
	r.abandon()
	return h
}

// reportFailure is the failed function of a resource that never gives up. The
// loss of the link is not reported again for each resource on it.
func (r *resource) reportFailure(err error, restoring bool) bool {
	if restoring {
		r.conn.events.report(messaging.Event{Kind: messaging.EventRestoreFailed, Err: fmt.Errorf("%s: %w", r.label, err)})
	}
	return true
}

// isAbandoned reports whether r, which may be nil, has given up.
func (r *resource) isAbandoned() bool {
	if r == nil {
		return false
	}
	r.conn.mu.Lock()
	defer r.conn.mu.Unlock()
	return r.abandoned
}
