package amqp

import (
	"context"
	"errors"
	"fmt"
	"math"
	"sync/atomic"

	"github.com/rabbitmq/amqp091-go"
	"golang.org/x/sync/semaphore"

	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport/driver"
)

// A replyStream receives the answers to calls, unacknowledged: on an exclusive
// queue, or by direct reply-to for a user who may not declare one.
type replyStream struct {
	link    *link
	name    string
	ch      *channel
	tag     string
	inbox   driver.Inbox[*amqp091.Delivery]
	stopped atomic.Bool
	done    chan struct{}

	// direct is the lane of a direct reply-to consumer, whose calls must be
	// published on its channel. They share it, and Close takes it alone.
	direct *lane
	inUse  *semaphore.Weighted
}

const allCalls = math.MaxInt32

// errRepliesEnded has an unsent call made again, once there is a new replyStream.
var errRepliesEnded = fmt.Errorf("%w: the channel for direct replies has closed", driver.ErrLinkDown)

func (l *link) consumeReplies(ctx context.Context, listener driver.StreamListener) (r *replyStream, err error) {
	r = &replyStream{link: l, name: ownName("reply", newID()), tag: "ferry-" + newID(), done: make(chan struct{})}
	r.inbox.Listener = listener
	if r.ch, err = l.consuming.open(ctx); err != nil {
		return nil, err
	}
	var replies <-chan amqp091.Delivery
	if err = r.ch.declareExclusive(r.name, nil); err == nil {
		replies, err = r.ch.Consume(r.name, r.tag, true, false, false, false, nil)
	}
	if refused(err, amqp091.AccessRefused) {
		replies, err = r.consumeDirect(ctx)
	}
	if err != nil {
		return nil, err
	}
	l.spawn(func() {
		defer close(r.done)
		for d := range replies {
			r.inbox.Put(&d)
		}
		if !r.stopped.Load() && !l.down() {
			listener.Ended(fmt.Errorf("the broker cancelled the consumer of %q", r.name))
		}
	})
	return r, nil
}

func (r *replyStream) consumeDirect(ctx context.Context) (replies <-chan amqp091.Delivery, err error) {
	pub := r.link.publisher
	if r.direct, err = r.link.openLane(ctx, pub.learnFromSharedLane); err != nil {
		return nil, err
	}
	r.direct.direct = true
	r.ch, r.name, r.inUse = r.direct.ch, directReplyTo+"#"+newID(), semaphore.NewWeighted(allCalls)
	if replies, err = r.ch.Consume(directReplyTo, r.tag, true, false, false, false, nil); err == nil {
		pub.direct.Store(r.name, r)
	}
	return replies, err
}

// sendDirectCall publishes a request whose ReplyTo is a direct replyStream's name.
func (l *link) sendDirectCall(ctx context.Context, p *parcel) error {
	found, _ := l.publisher.direct.Load(p.ReplyTo)
	r, ok := found.(*replyStream)
	if p.ReplyTo == directReplyTo {
		return fmt.Errorf("%w: ReplyTo %q works only on the channel that consumes it; use Connection.RPC", messaging.ErrInvalid, p.ReplyTo)
	}
	if !ok || !r.inUse.TryAcquire(1) {
		return errRepliesEnded
	}
	defer r.inUse.Release(1)
	if !l.publisher.proven(p) {
		if err := l.rehearse(ctx, p); err != nil {
			return err
		}
	}
	p.ReplyTo = directReplyTo
	f := new(flight)
	if err := r.direct.publish(ctx, p, driver.Confirm, f); errors.Is(err, errLaneClosed) {
		return errRepliesEnded
	} else if err != nil {
		return err
	}
	err := f.outcome(ctx)
	switch {
	case f.confirm.Acked():
		l.publisher.prove(p)
	case errors.Is(err, errCutOff) && r.direct.unacked() == 1:
		return r.direct.refusalOf(p)
	case errors.Is(err, errCutOff) && r.direct.refusal != nil:
		return unconfirmed(errors.New(reasonOf(r.direct.refusal)))
	}
	if errors.Is(err, errCutOff) || errors.Is(err, errMistakable) {
		return unconfirmed(err)
	}
	return err
}

// rehearse finds out what it can about a direct call that cannot go on trial,
// without delivering it: whether its exchange exists or, for a queue, whether
// the broker takes its like at all.
func (l *link) rehearse(ctx context.Context, p *parcel) error {
	if p.exchange == "" {
		standIn := parcel{Publishing: amqp091.Publishing{UserId: p.UserId, Body: p.Body}} // no queue has the empty name
		return l.publisher.trial(ctx, &standIn)
	}
	err := l.run(ctx, func() error { return l.checkExchange(ctx, p.exchange) })
	switch {
	case !errors.Is(err, messaging.ErrNotFound):
		return err
	case p.exchange == l.codec.exchange:
		return driver.ErrUnrouted
	}
	return driver.NoExchange(p.exchange)
}

func (r *replyStream) Queue() string { return r.name }

func (r *replyStream) Next(in *driver.Inbound) bool {
	d, ok := r.inbox.Take()
	if ok {
		r.link.codec.decode(d, true, in)
	}
	return ok
}

func (r *replyStream) Settle(driver.Settlement) {}

func (r *replyStream) Cancel(ctx context.Context) error { return r.Close(ctx) }

func (r *replyStream) Close(ctx context.Context) error {
	l := r.link
	if !r.stopped.Swap(true) {
		l.spawn(r.shutDown)
	}
	if r.direct != nil && l.blocked() {
		return nil // its socket is not being read
	}
	if err := l.wait(ctx, r.done); !errors.Is(err, driver.ErrLinkDown) {
		return err
	}
	return nil
}

func (r *replyStream) shutDown() {
	if r.direct == nil {
		_, _ = r.ch.QueueDelete(r.name, false, false, false) // failing that, it goes with the socket
	} else {
		r.link.publisher.direct.Delete(r.name)
		if r.inUse.Acquire(r.link.ctx, allCalls) != nil {
			return
		}
	}
	r.ch.close()
}
