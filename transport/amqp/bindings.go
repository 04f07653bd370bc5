package amqp

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/rabbitmq/amqp091-go"

	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport/driver"
)

const (
	// exchangePoll is how often a link checks that the exchanges behind its
	// subscriptions exist.
	exchangePoll = 2 * time.Second
	// A binding cannot be checked, only made again, which is a write across the
	// cluster. So every rebindPolls checks, rebindBatch subscriptions take a turn.
	rebindPolls = 5
	rebindBatch = 32
	// rebindGrace is how long subscribers get to bind to an exchange that was
	// made anew, before whoever made it carries on.
	rebindGrace = 2 * time.Second
)

// ensureTopicExchange reports whether it had to create the exchange. One that
// exists is used as it is.
func (l *link) ensureTopicExchange(ctx context.Context) (created bool, err error) {
	if err := l.checkExchange(ctx, l.codec.exchange); !missing(err) {
		return false, err
	}
	err = l.declareExchange(ctx, messaging.Exchange{Name: l.codec.exchange, Type: amqp091.ExchangeTopic})
	return err == nil, err
}

func (l *link) checkExchange(ctx context.Context, name string) error {
	return l.declareExchange(ctx, messaging.Exchange{Name: name, Passive: true})
}

// announce tells the subscribers of exchanges that were just created to bind
// again, and reports whether there may be any. It does not wait out an alarm.
func (l *link) announce(ctx context.Context, exchanges ...string) (heard bool) {
	ctx, cancel := context.WithTimeout(ctx, rebindGrace)
	defer cancel()
	for _, exchange := range exchanges {
		if l.blocked() {
			break
		}
		reached, err := l.signalKey(ctx, rebindKey(exchange), "")
		heard = heard || reached || errors.Is(err, errNacked)
	}
	return heard
}

// awaitExchange holds back topic messages, once the exchange was found missing,
// until it is back and live subscriptions have had time to bind to it.
func (k *keeper) awaitExchange(ctx context.Context) error {
	l := k.link
	if err := k.restoring.enter(ctx, l); err != nil {
		return err
	}
	var err error
	if k.exchangeLost.Swap(false) {
		if err = k.restoreExchange(ctx); err != nil {
			k.exchangeLost.Store(true)
		}
	}
	pause := time.Until(k.resumeAt)
	k.restoring.leave()
	if err != nil || pause <= 0 {
		return err
	}
	return l.sleep(ctx, pause)
}

func (k *keeper) restoreExchange(ctx context.Context) error {
	l := k.link
	l.publisher.forget()
	if _, err := await(ctx, l, func() (bool, error) { return l.ensureTopicExchange(ctx) }, nil); err != nil {
		return fmt.Errorf("create the topic exchange %q: %w", l.codec.exchange, err)
	}
	if l.announce(ctx, l.codec.exchange) {
		k.resumeAt = time.Now().Add(rebindGrace)
	}
	return ctx.Err()
}

// subscribeTopic binds src's queue to the topic exchange, which it creates if need be.
func (l *link) subscribeTopic(ctx context.Context, src *driver.Source) error {
	created, err := l.ensureTopicExchange(ctx)
	if err != nil {
		return err
	}
	if created {
		l.spawn(func() { l.announce(l.ctx, l.codec.exchange) })
	}
	return l.bindTopic(ctx, src)
}

func (l *link) bindTopic(ctx context.Context, src *driver.Source) error {
	key := bindingKey(src.Pattern)
	return l.call(ctx, func(ch *channel) error {
		if src.From == "" {
			return ch.QueueBind(src.Queue, key, l.codec.exchange, false, nil)
		}
		filter := fromExchange(src.Queue, src.From) // auto-deleted, so it goes with the queue
		if err := ch.ExchangeDeclare(filter, amqp091.ExchangeHeaders, true, true, true, false, nil); err != nil {
			return err
		}
		if err := ch.QueueBind(src.Queue, "", filter, false, Table{"x-match": "all", headerFrom: src.From}); err != nil {
			return err
		}
		return ch.ExchangeBind(filter, key, l.codec.exchange, false, nil)
	})
}

func (k *keeper) tendBindings() {
	l := k.link
	bound := func() []*stream {
		return l.liveStreams(func(s *stream) bool { return s.served && len(l.feeders(&s.src)) > 0 })
	}
	poll := time.NewTicker(exchangePoll)
	defer poll.Stop()
	var round []*stream // still to take their turn
	for polls, complete := 0, true; ; {
		select {
		case <-l.Done():
			return
		case <-k.rebind:
			complete = k.bindAgain(bound())
			continue
		case <-poll.C:
		}
		streams := bound()
		if polls++; !complete || k.anyDeleted(streams) {
			complete = k.bindAgain(streams)
		} else if polls%rebindPolls == 0 {
			if len(round) == 0 {
				round = streams
			}
			n := min(len(round), rebindBatch)
			k.bindAgain(round[:n])
			round = slices.Delete(round, 0, n)
		}
	}
}

// anyDeleted reports whether an exchange that feeds the streams is gone.
func (k *keeper) anyDeleted(streams []*stream) (deleted bool) {
	l, checked := k.link, map[string]bool{}
	for _, s := range streams {
		for _, exchange := range l.feeders(&s.src) {
			if !checked[exchange] && missing(l.checkExchange(l.ctx, exchange)) {
				deleted = true
				l.warn(fmt.Sprintf("exchange %q", exchange), errors.New("it was deleted; running subscriptions bind to it again, and others when they next start"))
			}
			checked[exchange] = true
		}
	}
	return deleted
}

// bindAgain reports whether it bound all of the streams that still run.
func (k *keeper) bindAgain(streams []*stream) bool {
	l, complete := k.link, true
	for _, s := range streams {
		if k.rebuilds.enter(l.ctx, l) != nil {
			return false
		}
		if s.work.Err() == nil {
			err := l.restoreBindings(&s.src)
			if complete = complete && err == nil; !errors.Is(l.classify(err), messaging.ErrNotFound) {
				l.warn(fmt.Sprintf("bind queue %q again", s.src.Queue), err)
			}
		}
		k.rebuilds.leave()
	}
	return complete
}

func (l *link) restoreBindings(src *driver.Source) error {
	if src.Pattern != "" {
		if err := l.subscribeTopic(l.ctx, src); err != nil {
			return err
		}
	}
	t := src.Subscription.Topology
	created, err := l.declareExchanges(l.ctx, t.Exchanges, false)
	defer l.announce(l.ctx, created...)
	if err != nil {
		return err
	}
	return l.declareBindings(l.ctx, t.Bindings, src.Queue)
}
