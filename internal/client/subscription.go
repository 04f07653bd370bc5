package client

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"

	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport/driver"
)

// A subscription keeps a stream open on its queue, and feeds it to its dispatcher.
type subscription struct {
	dispatcher
	conn     *connection
	consumer *consumer
	source   driver.Source
	queue    atomic.Pointer[string] // the broker names an unnamed queue anew on each link
	resource *resource
	shutdown *shutdown
	started  chan struct{} // closed once Subscribe has filled in all of the above
	fault    atomic.Pointer[error]
}

type handlerKey struct{}

// handlerOf returns the subscription whose handler was given ctx, or nil.
func handlerOf(ctx context.Context) *subscription {
	s, _ := ctx.Value(handlerKey{}).(*subscription)
	return s
}

func (co *consumer) subscribe(ctx context.Context, src driver.Source, h messaging.Handler) (*subscription, error) {
	s := &subscription{conn: co.conn, consumer: co, source: src, started: make(chan struct{})}
	s.queue.Store(&src.Queue)
	s.shutdown = newShutdown(s.conn.shutdown.cleanup)
	s.source.Done = s.shutdown.done
	s.init(s)
	s.resource = &resource{
		label: fmt.Sprintf("subscription to queue %q", src.Queue),
		needs: co.name.upkeep(), setUp: s.consume, failed: s.failed,
	}
	if err := s.conn.keep(ctx, s.resource); err != nil {
		co.ownQueues.remove(src.Queue)
		s.shutdown.finish()
		return nil, err
	}
	at := messaging.Endpoint{Name: co.cfg.Name, Queue: s.Queue(), Topic: src.Pattern, Group: src.Subscription.Group}
	h, _ = wrap(s.conn, at, h, func(m messaging.Middleware) func(messaging.Endpoint, messaging.Handler) messaging.Handler {
		return m.Handle
	})
	s.start(h)
	co.subscriptions.add(s)
	close(s.started)
	return s, nil
}

// consume sets the subscription up on one link.
func (s *subscription) consume(ctx context.Context, h *hold) error {
	src := s.source
	if t := src.Subscription.Topology; !isEmpty(t) {
		generated, err := h.link.Declare(ctx, t)
		if err != nil {
			return err
		}
		if src.Queue == "" {
			src.Queue = generated
		}
		h.declared = naming(t, generated)
	}
	stream, err := h.link.Consume(ctx, src, streamListener{h, s.wake})
	if err != nil {
		return err
	}
	s.queue.Store(&src.Queue)
	f := s.attach(h.link, stream)
	h.undo = func(ctx context.Context) error {
		s.detach(f)
		return stream.Close(ctx)
	}
	s.report(messaging.EventSubscribed, "", nil)
	return nil
}

// A streamListener passes a stream's end to its hold, and its arrivals to a bell.
type streamListener struct {
	*hold
	arrivals bell
}

func (l streamListener) Ready() { l.arrivals.ring() }

// failed reports a lost stream, and ends the subscription if it must not be
// set up again.
func (s *subscription) failed(err error, restoring bool) (again bool) {
	<-s.started
	linkLost := errors.Is(err, driver.ErrLinkDown)
	again = !s.consumer.name.upkeep().isAbandoned() && (!s.source.Subscription.Once || !linkLost)
	if restoring || !linkLost || !again {
		s.report(messaging.EventSubscriptionFailed, "", err)
	}
	if !again {
		err = failure("subscription", s.Queue(), err)
		s.fault.Store(&err)
		s.closeInBackground()
	}
	return again
}

func (s *subscription) report(kind messaging.EventKind, messageID string, err error) {
	s.conn.events.report(messaging.Event{Kind: kind, Queue: s.Queue(), MessageID: messageID, Err: err})
}

func (s *subscription) Queue() string         { return *s.queue.Load() }
func (s *subscription) Done() <-chan struct{} { return s.shutdown.done }

func (s *subscription) Err() error {
	if err := s.fault.Load(); err != nil && isClosed(s.Done()) {
		return *err
	}
	return nil
}

func (s *subscription) Close(ctx context.Context) error {
	return closeFor(ctx, "close subscription", s.Queue(), s.close)
}

// halt stops intake at once, so that a handler that closes its own subscription
// is the last to start. With NoAck, what has arrived is still run.
func (s *subscription) halt() {
	if !s.source.Subscription.NoAck {
		s.setIntake(intakeStopped)
	}
}

func (s *subscription) close(ctx context.Context) error {
	s.halt()
	return s.shutdown.run(ctx, handlerOf(ctx) == s, s.drain)
}

// closeInBackground is close for a caller that the drain waits for.
func (s *subscription) closeInBackground() {
	s.halt()
	_ = s.shutdown.run(context.Background(), true, s.drain) // a detached run has no error
}

func (s *subscription) Unsubscribe(ctx context.Context) error {
	return closeFor(ctx, "unsubscribe", s.Queue(), s.unsubscribe)
}

func (s *subscription) unsubscribe(ctx context.Context) error {
	if !isOwn(s.source.Subscription) {
		return s.close(ctx)
	}
	if handlerOf(ctx) == s { // it cannot wait for the drain, so the drain removes the queue
		s.halt()
		return s.shutdown.run(ctx, true, func(patience, cleanup context.Context) error {
			return s.end(patience, cleanup, true)
		})
	}
	if err := s.close(ctx); err != nil {
		return err
	}
	return s.conn.calls.run(ctx, func(ctx context.Context) error {
		return s.conn.withLink(ctx, func(l *link) error { return l.Remove(ctx, s.source) })
	})
}

func (s *subscription) drain(patience, cleanup context.Context) error {
	// After a fault the queue is left to expire, as when a consumer vanishes.
	return s.end(patience, cleanup, s.source.Kind == driver.Temporary && s.fault.Load() == nil)
}

// end, which follows halt, lets the messages in hand finish, and hands back the rest.
func (s *subscription) end(patience, cleanup context.Context, removeQueue bool) error {
	defer s.consumer.subscriptions.remove(s)
	defer s.consumer.ownQueues.remove(s.source.Queue)
	h := s.resource.stop()
	drainErr := s.finish(patience, h)
	closeErr := h.release(cleanup)
	if l := s.conn.link.Load(); removeQueue && closeErr == nil && !l.lost() {
		closeErr = l.unlessLost(l.Remove(cleanup, s.source))
	}
	return errors.Join(drainErr, closeErr)
}
