package amqp

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/rabbitmq/amqp091-go"

	"github.com/ferrymq/ferry/messaging"
)

const (
	presencePoll = 500 * time.Millisecond
	// echoPatience is how long a probe's echo may take.
	echoPatience = 2 * time.Second
)

func presenceKey(role messaging.Role, name string) string { return ownName(role.String(), name) }

// echoKey is where the queue of a name's holder dead-letters the probes that it drops.
func echoKey(role messaging.Role, name string) string { return ownName(role.String()+"-echo", name) }

// A watch probes the queues that a name's holders have bound, and the probe is
// returned if there is none.
//
// RabbitMQ 4 keeps a holder's queue for as long as its node is down, and nacks
// every probe meanwhile. The watch then listens for the echoes of the others.
type watch struct {
	link *link
	role messaging.Role
	name string

	ch     *channel // nil unless it is listening
	echoes <-chan amqp091.Delivery
}

func (l *link) Watch(ctx context.Context, role messaging.Role, name string, f func(online bool)) (func(), error) {
	w := &watch{link: l, role: role, name: name}
	online, err := w.probe(ctx)
	if err != nil {
		w.stopListening()
		return nil, err
	}
	f(online)
	watching, stop := context.WithCancel(l.ctx)
	l.spawn(func() {
		defer w.stopListening()
		for failing := false; l.sleep(watching, presencePoll) == nil; {
			online, err := w.probe(watching)
			if err == nil {
				f(online)
			} else if !failing {
				l.warn(fmt.Sprintf("watch %v %q", role, name), err)
			}
			failing = err != nil
		}
	})
	return stop, nil
}

// probe reports whether anyone holds the name.
func (w *watch) probe(ctx context.Context) (bool, error) {
	for nacks := 0; ; nacks++ {
		online, err := w.link.signalKey(ctx, presenceKey(w.role, w.name), "")
		switch {
		case !errors.Is(err, errNacked):
			w.stopListening()
			return online, err
		case w.ch != nil:
			return w.awaitEcho(ctx)
		case nacks == 0: // it may come from a holder that is just going
			err = w.link.sleep(ctx, reclaimPoll)
		default:
			err = w.listen(ctx)
		}
		if err != nil {
			return false, err
		}
	}
}

func (w *watch) listen(ctx context.Context) error {
	l := w.link
	var echoes <-chan amqp091.Delivery
	ch, err := await(ctx, l, func() (*channel, error) {
		ch, err := l.consuming.open(ctx)
		if err != nil {
			return nil, err
		}
		// Holding none, the queue passes on an echo only while the consumer has room.
		queue := ownName("echoes", newID())
		if _, err = ch.QueueDeclare(queue, false, true, true, false, Table{amqp091.QueueMaxLenArg: int64(0)}); err != nil {
			return nil, err
		}
		if _, echoes, err = ch.consume(queue, 1); err != nil {
			return nil, err
		}
		return ch, ch.QueueBind(queue, echoKey(w.role, w.name), signalExchange, false, nil)
	}, (*channel).close)
	if err == nil {
		w.ch, w.echoes = ch, echoes
	}
	return err
}

// awaitEcho takes the echo of any watcher's probe since it took the last.
func (w *watch) awaitEcho(ctx context.Context) (bool, error) {
	select {
	case echo, ok := <-w.echoes:
		if !ok {
			w.stopListening()
			return false, w.link.classify(amqp091.ErrClosed)
		}
		return true, w.link.classify(echo.Ack(false))
	case <-time.After(echoPatience):
		return false, nil
	case <-ctx.Done():
		return false, ctx.Err()
	}
}

func (w *watch) stopListening() {
	if w.ch != nil {
		w.link.spawn(w.ch.close)
		w.ch = nil
	}
}
