package amqp

import (
	"context"
	"fmt"
	"time"

	"github.com/rabbitmq/amqp091-go"

	"github.com/ferrymq/ferry/transport/driver"
)

// The broker's counts lag a moment behind a closed channel, so they are polled.
const (
	countPoll     = 5 * time.Millisecond
	countPatience = 2 * time.Second
)

func (l *link) Consume(ctx context.Context, src driver.Source, listener driver.StreamListener) (driver.Stream, error) {
	var created bool
	removeIfNew := func() {
		if created && src.Kind == driver.Temporary {
			l.warn(fmt.Sprintf("delete the unused queue %q", src.Queue), l.Remove(l.ctx, src))
		}
	}
	return await(ctx, l, func() (s driver.Stream, err error) {
		if src.Kind == driver.Replies {
			s, err = l.consumeReplies(ctx, listener)
		} else if created, err = l.prepare(ctx, &src); err == nil {
			s, err = l.startStream(ctx, src, listener)
		}
		if err != nil {
			removeIfNew()
			return nil, err
		}
		return s, nil
	}, func(s driver.Stream) {
		_ = s.Close(l.ctx) // fails only with the link
		removeIfNew()
	})
}

// prepare creates src's queue and binding, and reports whether the queue is new.
func (l *link) prepare(ctx context.Context, src *driver.Source) (created bool, err error) {
	if src.Kind == driver.Existing {
		return false, nil
	}
	if _, err = l.inspect(ctx, src.Queue); missing(err) {
		var expires time.Duration
		if src.Kind == driver.Temporary {
			expires = driver.TemporaryQueueLife
		}
		err = l.declareOwn(ctx, src.Queue, expires)
		created = err == nil
	}
	if err == nil && src.Pattern != "" {
		err = l.subscribeTopic(ctx, src)
	}
	return created, err
}

func (l *link) startStream(ctx context.Context, src driver.Source, listener driver.StreamListener) (*stream, error) {
	s := l.newStream(src, listener)
	if s.served = src.Kind != driver.Existing; s.served {
		if err := l.keeper.serve(ctx, &src); err != nil {
			s.abandon()
			return nil, err
		}
	}
	err := l.onQueue(ctx, func(ch *channel) (err error) {
		s.ch = ch
		s.tag, s.deliveries, err = ch.consume(src.Queue, src.Prefetch)
		return err
	})
	if err != nil {
		if s.abandon(); s.served {
			l.keeper.dismiss(&src)
		}
		return nil, err
	}
	return s, s.start()
}

func (l *link) Remove(ctx context.Context, src driver.Source) error {
	return l.run(ctx, func() error {
		if err := l.keeper.rebuilds.enter(ctx, l); err != nil { // let a rebinding under way finish
			return err
		}
		l.keeper.rebuilds.leave()
		// A quorum queue has no delete-if-unused.
		unused, err := l.poll(ctx, src.Queue, func(q amqp091.Queue) bool { return q.Consumers == 0 })
		if unused || missing(err) {
			return l.deleteWorkQueue(ctx, src.Queue)
		}
		return err
	})
}

// poll reports whether a queue's counts come to satisfy ok within countPatience.
func (l *link) poll(ctx context.Context, queue string, ok func(amqp091.Queue) bool) (bool, error) {
	giveUp := time.Now().Add(countPatience)
	for pause := countPoll; ; pause += pause / 2 {
		q, err := l.inspect(ctx, queue)
		if err != nil || ok(q) {
			return err == nil, err
		}
		if time.Now().After(giveUp) {
			return false, nil
		}
		if err := l.sleep(ctx, pause); err != nil {
			return false, err
		}
	}
}

// deleteWorkQueue deletes the side queues first, so that a subscription that
// declares the queue again finds none.
func (l *link) deleteWorkQueue(ctx context.Context, queue string) error {
	if err := l.deleteSides(ctx, queue); err != nil {
		return err
	}
	return l.deleteQueues(ctx, queue)
}
