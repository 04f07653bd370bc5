package amqp

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"github.com/rabbitmq/amqp091-go"

	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport/driver"
)

const (
	// exchangePoll is how often a link with topic subscriptions checks that
	// the topic exchange exists.
	exchangePoll = 2 * time.Second
	// A binding cannot be checked, only made again, which is a write across
	// the cluster. So every rebindPolls checks, rebindBatch are made again.
	rebindPolls = 5
	rebindBatch = 32
	// rebindGrace is how long subscribers get to bind to a new topic exchange
	// before a publisher that found it missing carries on.
	rebindGrace = 2 * time.Second

	// sideQueuesKey is the routing key of the notice that a queue, named in
	// the body, now has side queues.
	sideQueuesKey = "ferry.side-queues"
)

// rebindKey is the routing key of the notice that a topic exchange was made anew.
func rebindKey(exchange string) string { return ownName("rebind", exchange) }

// A keeper makes up for what RabbitMQ does not tell a consumer: that its
// bindings are gone, or that its queue has gained side queues. Links tell each
// other with notices.
type keeper struct {
	link *link

	turn          limit // guards the next five
	ch            *channel
	queue         string
	hearing       []string // routing keys
	deaf, tending bool
	rebind        signal
	rebuilds      limit // held while a stream's binding is made again

	exchangeLost atomic.Bool // a publish found the topic exchange missing
	restoring    limit       // guards resumeAt
	resumeAt     time.Time
}

func newKeeper(l *link) *keeper {
	return &keeper{link: l, turn: make(limit, 1), rebind: newSignal(), rebuilds: make(limit, 1), restoring: make(limit, 1)}
}

// serve starts to look after a subscription like src.
func (k *keeper) serve(ctx context.Context, src *driver.Source) error {
	if err := k.turn.enter(ctx, k.link); err != nil {
		return err
	}
	defer k.turn.leave()
	keys := []string{sideQueuesKey}
	if src.Pattern != "" {
		keys = append(keys, rebindKey(k.link.codec.exchange))
		k.tending = k.tending || k.link.spawn(k.tendBindings)
	}
	for _, key := range keys {
		if k.deaf || slices.Contains(k.hearing, key) {
			continue
		}
		if err := k.hear(ctx, key); refused(err, amqp091.AccessRefused) {
			k.deaf = true
			k.link.warn("this connection cannot hear Ferry's notices, so it may be late to see others' retries or a new exchange", err)
		} else if err != nil {
			return err
		}
		k.hearing = append(k.hearing, key)
	}
	return nil
}

func (k *keeper) hear(ctx context.Context, key string) error {
	if k.ch == nil {
		if err := k.listen(ctx); err != nil {
			return err
		}
	}
	return k.ch.QueueBind(k.queue, key, signalExchange, false, nil)
}

func (k *keeper) listen(ctx context.Context) error {
	l, queue := k.link, ownName("notices", newID())
	ch, err := l.consuming.open(ctx)
	if err != nil {
		return err
	}
	if err := ch.declareExclusive(queue, nil); err != nil {
		return err
	}
	notices, err := ch.Consume(queue, "", true, false, false, false, nil)
	if err != nil {
		return err
	}
	k.queue, k.ch = queue, ch
	l.spawn(func() {
		for n := range notices {
			if n.RoutingKey == sideQueuesKey {
				l.noticeSideQueues(string(n.Body))
			} else {
				k.rebind.raise()
			}
		}
		if !ch.IsClosed() { // closed, it was refused a binding, and serve has said so
			l.fail(fmt.Errorf("the broker cancelled the consumer of %q", queue))
		}
	})
	return nil
}

// signalKey publishes to whoever is bound under key, and reports whether anyone is.
func (l *link) signalKey(ctx context.Context, key, body string) (heard bool, err error) {
	err = l.sendParcels(ctx, parcel{
		exchange: signalExchange, key: key, mandatory: true,
		Publishing: amqp091.Publishing{MessageId: newID(), Body: []byte(body)},
	})[0]
	if errors.Is(err, driver.ErrUnrouted) {
		return false, nil
	}
	return err == nil, err
}

func (l *link) topicExchange(passive bool) messaging.Exchange {
	return messaging.Exchange{Name: l.codec.exchange, Type: amqp091.ExchangeTopic, Passive: passive}
}

// ensureExchange creates the topic exchange if it is missing, and then tells
// the subscribers that it may have had.
func (k *keeper) ensureExchange(ctx context.Context) (created bool, err error) {
	l := k.link
	if err := l.declareExchange(ctx, l.topicExchange(true)); !missing(err) {
		return false, err
	}
	if err := l.declareExchange(ctx, l.topicExchange(false)); err != nil {
		return false, err
	}
	k.rebind.raise()
	l.spawn(func() { // a resource alarm would hold it up
		if _, err := l.signalKey(l.ctx, rebindKey(l.codec.exchange), ""); !errors.Is(err, messaging.ErrUnauthorized) {
			l.warn("tell subscribers to bind again", err)
		}
	})
	return true, nil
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
	err := l.run(ctx, func() error {
		if err := l.declareExchange(ctx, l.topicExchange(true)); !missing(err) {
			return err
		}
		return l.declareExchange(ctx, l.topicExchange(false))
	})
	if err != nil {
		return fmt.Errorf("create the topic exchange %q: %w", l.codec.exchange, err)
	}
	heard, err := l.signalKey(ctx, rebindKey(l.codec.exchange), "")
	switch {
	case ctx.Err() != nil:
		return ctx.Err() // not err, which may say that the notice is unconfirmed
	case heard || err != nil:
		k.resumeAt = time.Now().Add(rebindGrace)
	}
	return nil
}

// bindTopic binds src's queue to the topic exchange, which exists.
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
	bound := func() []*stream { return l.liveStreams(func(s *stream) bool { return s.src.Pattern != "" }) }
	poll := time.NewTicker(exchangePoll)
	defer poll.Stop()
	var round []*stream // still to be bound again in this round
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
		if len(streams) == 0 {
			continue
		}
		created, err := k.ensureExchange(l.ctx)
		if created {
			err = errors.New("it was deleted, and has been made again; subscriptions that are not running have lost their bindings")
		}
		l.warn(fmt.Sprintf("topic exchange %q", l.codec.exchange), err)
		if polls++; !complete {
			k.rebind.raise()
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

// bindAgain reports whether it bound all of the streams that still run.
func (k *keeper) bindAgain(streams []*stream) bool {
	l, complete := k.link, true
	for _, s := range streams {
		if k.rebuilds.enter(l.ctx, l) != nil {
			return false
		}
		if s.work.Err() == nil {
			if err := l.bindTopic(l.ctx, &s.src); err != nil {
				if complete = false; !missing(err) {
					l.warn(fmt.Sprintf("bind queue %q again", s.src.Queue), err)
				}
			}
		}
		k.rebuilds.leave()
	}
	return complete
}
