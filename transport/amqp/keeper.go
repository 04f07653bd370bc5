package amqp

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/rabbitmq/amqp091-go"

	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport/driver"
)

const (
	// sideQueuesKey is the routing key of the notice that a queue, named in
	// the body, now has side queues.
	sideQueuesKey = "ferry.side-queues"
	// noticePatience is how long that notice's confirm may delay a retry.
	noticePatience = time.Second
)

// rebindKey is the routing key of the notice that an exchange was made anew.
func rebindKey(exchange string) string { return ownName("rebind", exchange) }

// A keeper makes up for what RabbitMQ does not tell a consumer: that its
// bindings are gone, or that its queue has gained side queues. Links tell each
// other with notices.
type keeper struct {
	link *link

	turn          limit // guards the next five
	ch            *channel
	queue         string
	hearing       map[string]int // routing keys, each with the streams that need it
	deaf, tending bool
	rebind        signal
	rebuilds      limit // held while a stream's binding is made again

	exchangeLost atomic.Bool // a publish found the topic exchange missing
	restoring    limit       // guards resumeAt
	resumeAt     time.Time
}

func newKeeper(l *link) *keeper {
	return &keeper{link: l, hearing: map[string]int{}, turn: make(limit, 1), rebind: newSignal(), rebuilds: make(limit, 1), restoring: make(limit, 1)}
}

// feeders lists the exchanges whose deletion would cut a source off.
func (l *link) feeders(src *driver.Source) (exchanges []string) {
	if src.Pattern != "" {
		exchanges = append(exchanges, l.codec.exchange)
	}
	for _, b := range src.Subscription.Topology.Bindings {
		exchanges = append(exchanges, b.Exchange)
	}
	return exchanges
}

// serve starts to look after a subscription like src, until it is dismissed.
func (k *keeper) serve(ctx context.Context, src *driver.Source) error {
	if err := k.turn.enter(ctx, k.link); err != nil {
		return err
	}
	defer k.turn.leave()
	keys := []string{sideQueuesKey}
	for _, exchange := range k.link.feeders(src) {
		keys = append(keys, rebindKey(exchange))
		k.tending = k.tending || k.link.spawn(k.tendBindings)
	}
	for _, key := range keys {
		if err := k.hear(ctx, key); refused(err, amqp091.AccessRefused) {
			k.deaf = true
			k.link.warn("this connection cannot hear Ferry's notices, so it may be late to see a new exchange, and leave others' retries to them", err)
		} else if err != nil {
			return err
		}
	}
	for _, key := range keys {
		k.hearing[key]++
	}
	return nil
}

func (k *keeper) hear(ctx context.Context, key string) error {
	if k.deaf || k.hearing[key] > 0 {
		return nil
	}
	if k.ch == nil {
		if err := k.listen(ctx); err != nil {
			return err
		}
	}
	return k.ch.QueueBind(k.queue, key, signalExchange, false, nil)
}

// dismiss stops listening for the exchanges that fed only src, since whoever
// makes one anew waits for its listeners.
func (k *keeper) dismiss(src *driver.Source) {
	l := k.link
	if k.turn.enter(l.ctx, l) != nil {
		return
	}
	defer k.turn.leave()
	for _, exchange := range l.feeders(src) {
		key := rebindKey(exchange)
		if k.hearing[key]--; k.hearing[key] == 0 {
			if delete(k.hearing, key); !k.deaf {
				l.warn("stop listening for notices", k.ch.QueueUnbind(k.queue, key, signalExchange, nil))
			}
		}
	}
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
		if ch.IsClosed() {
			if e := <-ch.closed; e == nil || e.Code == amqp091.AccessRefused || l.down() { // serve reports a refused binding
				return
			}
		}
		l.fail(fmt.Errorf("the broker ended the consumer of %q", queue))
	})
	return nil
}

// announceSideQueues waits until the notice is sent, but only briefly for its
// confirm: a listener that is closing or whose node is down nacks it, and one
// whose node is silent holds it up for a minute.
func (l *link) announceSideQueues(ctx context.Context, queue string) error {
	for {
		brief, cancel := context.WithTimeout(ctx, noticePatience)
		_, err := l.signalKey(brief, sideQueuesKey, queue)
		cancel()
		if errors.Is(err, messaging.ErrUnconfirmed) {
			return nil
		}
		if !errors.Is(err, context.DeadlineExceeded) || ctx.Err() != nil {
			return err
		}
	}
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
