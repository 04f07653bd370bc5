package amqp

import (
	"context"
	"errors"

	"github.com/rabbitmq/amqp091-go"

	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport/driver"
)

func (l *link) Inspect(ctx context.Context, queue string) (messaging.QueueInfo, error) {
	return await(ctx, l, func() (info messaging.QueueInfo, err error) {
		suspects, err := l.sweepExisting(ctx, queue)
		if err != nil {
			return info, err
		}
		q, err := l.inspect(ctx, queue)
		if err != nil {
			return info, err
		}
		dead, err := l.inspect(ctx, deadQueue(queue))
		if err != nil && !missing(err) && !refused(err, amqp091.AccessRefused) {
			return info, err
		}
		return messaging.QueueInfo{Messages: q.Messages + suspects, Consumers: q.Consumers, DeadLetters: dead.Messages}, nil
	}, nil)
}

// sweepExisting is sweep for a queue that must exist.
func (l *link) sweepExisting(ctx context.Context, queue string) (suspects int, err error) {
	if _, err := l.inspect(ctx, queue); err != nil {
		return 0, err
	}
	return l.sweep(ctx, queue)
}

// unheard is the listener of the stream that holds a message from Get.
type unheard struct{}

func (unheard) Ready()      {}
func (unheard) Ended(error) {}

func (l *link) Get(ctx context.Context, queue string, in *driver.Inbound) (driver.Settler, error) {
	var got driver.Inbound // in may not be written once Get has returned
	s, err := await(ctx, l, func() (*stream, error) {
		if err := l.refuseLog(ctx, queue); err != nil {
			return nil, err
		}
		s, err := l.get(ctx, queue, queue, &got)
		if !errors.Is(err, messaging.ErrEmpty) {
			return s, err
		}
		suspects, err := l.sweep(ctx, queue)
		if err != nil {
			return nil, err
		}
		if suspects > 0 {
			return l.get(ctx, queue, suspectQueue(queue), &got)
		}
		return l.get(ctx, queue, queue, &got)
	}, func(s *stream) { _ = s.Close(l.ctx) })
	if err != nil {
		return nil, err
	}
	got.Responder = in.Responder
	*in = got
	return s, nil
}

// get takes one of queue's messages from source, which is it or its suspects.
func (l *link) get(ctx context.Context, queue, source string, in *driver.Inbound) (*stream, error) {
	h := &held{suspect: source != queue, out: true}
	var holder *channel
	err := l.onQueue(ctx, func(ch *channel) (err error) {
		var ok bool
		if h.Delivery, ok, err = ch.Get(source, false); err == nil && !ok {
			return messaging.ErrEmpty
		}
		holder = ch
		return err
	})
	if err != nil {
		return nil, err
	}
	s := l.newStream(driver.Source{Queue: queue, Prefetch: 1}, unheard{})
	for _, sibling := range l.liveStreams(func(other *stream) bool { return other.src.Queue == queue }) {
		s.sides.expires = sibling.sides.expires
	}
	s.ch, s.out = holder, 1
	if s.ledger.add(h); h.suspect {
		s.trial.suspect = h
	}
	s.decode(h, in)
	in.Remaining = int(h.MessageCount)
	return s, s.start()
}

func (l *link) Purge(ctx context.Context, queue string) (int, error) {
	return await(ctx, l, func() (int, error) {
		if err := l.refuseLog(ctx, queue); err != nil {
			return 0, err
		}
		suspects, err := l.sweepExisting(ctx, queue)
		if suspects > 0 {
			suspects, err = l.purge(ctx, suspectQueue(queue))
		}
		if err != nil {
			return 0, err
		}
		n, err := l.purge(ctx, queue)
		return n + suspects, err
	}, nil)
}

func (l *link) purge(ctx context.Context, queue string) (n int, err error) {
	err = l.call(ctx, func(ch *channel) error {
		n, err = ch.QueuePurge(queue, false)
		return err
	})
	return n, err
}

func (l *link) Unbind(ctx context.Context, b messaging.Binding) error {
	args, err := l.arguments(b.Arguments)
	if err != nil {
		return err
	}
	return l.run(ctx, func() error {
		err := l.call(ctx, func(ch *channel) error {
			if b.ToExchange != "" {
				return ch.ExchangeUnbind(b.ToExchange, b.RoutingKey, b.Exchange, false, args)
			}
			return ch.QueueUnbind(b.Queue, b.RoutingKey, b.Exchange, args)
		})
		if missing(err) {
			return nil
		}
		return err
	})
}

func (l *link) DeleteQueue(ctx context.Context, queue string) error {
	return l.run(ctx, func() error { return l.deleteWorkQueue(ctx, queue) })
}

func (l *link) DeleteExchange(ctx context.Context, exchange string) error {
	defer l.publisher.forget()
	return l.run(ctx, func() error {
		return l.call(ctx, func(ch *channel) error { return ch.ExchangeDelete(exchange, false, false) })
	})
}
