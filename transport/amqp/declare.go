package amqp

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"math"
	"slices"
	"time"

	"github.com/rabbitmq/amqp091-go"

	"github.com/ferrymq/ferry/messaging"
)

const (
	argDeliveryLimit = "x-delivery-limit"
	argMasterLocator = "x-queue-master-locator"
)

// ownArguments are those of a queue from which the broker deletes nothing
// that has not expired. A delivery limit of -1 would be 0 to RabbitMQ 3.
func ownArguments(expires time.Duration) Table {
	args := Table{amqp091.QueueTypeArg: amqp091.QueueTypeQuorum, argDeliveryLimit: int64(math.MaxInt32)}
	if expires > 0 {
		args[amqp091.QueueTTLArg] = expires.Milliseconds()
	}
	return args
}

// declareOwn creates a queue of Ferry's. One that exists in another form will do.
func (l *link) declareOwn(ctx context.Context, queue string, expires time.Duration) error {
	err := l.call(ctx, func(ch *channel) error {
		_, err := ch.declare(queue, true, false, false, ownArguments(expires))
		return err
	})
	if refused(err, amqp091.PreconditionFailed, "inequivalent arg") {
		return nil
	}
	return err
}

// declare returns the queue's name, which the broker makes up if it is empty.
func (ch *channel) declare(queue string, durable, autoDelete, exclusive bool, args Table) (string, error) {
	if isDirectReply(queue) {
		return "", fmt.Errorf("%w: the name %q is the broker's own, for direct replies", messaging.ErrInvalid, queue)
	}
	q, err := ch.QueueDeclare(queue, durable, autoDelete, exclusive, false, args)
	return q.Name, err
}

// declareExclusive creates a queue that goes with the channel's socket.
func (ch *channel) declareExclusive(queue string, args Table) error {
	_, err := ch.declare(queue, false, false, true, args)
	return err
}

func (l *link) deleteQueues(ctx context.Context, queues ...string) error {
	return l.call(ctx, func(ch *channel) error {
		for _, queue := range queues {
			if _, err := ch.QueueDelete(queue, false, false, false); err != nil {
				return err
			}
		}
		return nil
	})
}

func (l *link) Declare(ctx context.Context, t messaging.Topology) (string, error) {
	undo := func(generated string) {
		if generated != "" {
			l.warn("delete an unused queue", l.deleteQueues(l.ctx, generated))
		}
	}
	return await(ctx, l, func() (string, error) {
		generated, err := l.declare(ctx, t)
		if err != nil {
			undo(generated)
			return "", err
		}
		return generated, nil
	}, undo)
}

func (l *link) declare(ctx context.Context, t messaging.Topology) (generated string, err error) {
	created, err := l.declareExchanges(ctx, t.Exchanges, true)
	if err != nil {
		return "", err
	}
	for _, q := range t.Queues {
		name, err := l.declareQueue(ctx, q)
		if err != nil {
			return generated, fmt.Errorf("queue %q: %w", q.Name, l.classify(err))
		}
		if q.Name == "" {
			generated = name
		}
	}
	if err = l.declareBindings(ctx, t.Bindings, generated); err == nil && l.announce(ctx, created...) {
		err = l.sleep(ctx, rebindGrace)
	}
	return generated, err
}

// declareExchanges returns the names of those that it created. It compares
// those that exist with their description only if asked to verify.
func (l *link) declareExchanges(ctx context.Context, exchanges []messaging.Exchange, verify bool) (created []string, err error) {
	for _, e := range exchanges {
		err := l.checkExchange(ctx, e.Name)
		absent := missing(err)
		if !e.Passive && (verify || absent) {
			err = l.declareExchange(ctx, e)
		}
		if err != nil {
			return created, fmt.Errorf("exchange %q: %w", e.Name, l.classify(err))
		}
		if absent {
			created = append(created, e.Name)
		}
	}
	return created, nil
}

// declareBindings makes those with no destination lead to the unnamed queue.
func (l *link) declareBindings(ctx context.Context, bindings []messaging.Binding, unnamed string) error {
	for _, b := range bindings {
		if b.ToExchange == "" {
			b.Queue = cmp.Or(b.Queue, unnamed)
		}
		if err := l.bind(ctx, b); err != nil {
			return fmt.Errorf("binding from %q to %q: %w", b.Exchange, b.Queue+b.ToExchange, l.classify(err))
		}
	}
	return nil
}

// arguments converts a declaration's arguments, which must fit in its frame.
func (l *link) arguments(args map[string]any) (Table, error) {
	const otherFields = 1 << 10
	table, err := toTable(args)
	if err == nil && fieldSize(table) > l.codec.frameSize-otherFields {
		err = fmt.Errorf("they do not fit in a frame of %d bytes", l.codec.frameSize)
	}
	if err != nil {
		return nil, fmt.Errorf("%w Arguments: %w", messaging.ErrInvalid, err)
	}
	return table, nil
}

func (l *link) declareExchange(ctx context.Context, e messaging.Exchange) error {
	args, err := l.arguments(e.Arguments)
	if err != nil {
		return err
	}
	kind := cmp.Or(e.Type, amqp091.ExchangeDirect)
	if e.Passive {
		return l.look(ctx, e.Name, func(ch *channel) error {
			return ch.ExchangeDeclarePassive(e.Name, kind, false, false, false, false, nil)
		})
	}
	call := l.call
	if !slices.Contains([]string{amqp091.ExchangeDirect, amqp091.ExchangeTopic, amqp091.ExchangeFanout, amqp091.ExchangeHeaders}, kind) {
		call = l.callApart // an unknown type closes the socket
	}
	return call(ctx, func(ch *channel) error {
		return ch.ExchangeDeclare(e.Name, kind, !e.Transient, e.AutoDelete, e.Internal, false, args)
	})
}

func (l *link) declareQueue(ctx context.Context, q messaging.Queue) (name string, err error) {
	if q.Passive {
		_, err := l.inspect(ctx, q.Name)
		return q.Name, err
	}
	asked, err := l.arguments(q.Arguments)
	if err != nil {
		return "", err
	}
	if q.Expires > 0 {
		asked[amqp091.QueueTTLArg] = max(q.Expires.Milliseconds(), 1)
	}
	if q.MaxLength > 0 {
		asked[amqp091.QueueMaxLenArg] = int64(q.MaxLength)
		if asked[amqp091.QueueOverflowArg] == nil {
			asked[amqp091.QueueOverflowArg] = amqp091.QueueOverflowRejectPublish
		}
	}
	exclusive := q.Exclusive || q.Name == ""
	durable := !q.Transient && !exclusive
	call := l.call
	if exclusive {
		delete(asked, argMasterLocator) // it is always on its socket's node
	} else if !durable || asked[argMasterLocator] != nil {
		call = l.callApart // a broker that no longer allows such queues closes the socket
	}
	for _, args := range queueForms(asked, durable && !q.AutoDelete) {
		err = call(ctx, func(ch *channel) error {
			name, err = ch.declare(q.Name, durable, q.AutoDelete, exclusive, args)
			return err
		})
		if !refused(err, amqp091.PreconditionFailed, "'"+amqp091.QueueTypeArg+"'", "'"+argDeliveryLimit+"'", "invalid arg") {
			break
		}
	}
	return name, err
}

// queueForms lists the arguments to declare a queue with, best first. Ferry's
// own choices give way to a queue that exists, or to an argument that only a
// classic queue takes, so that a mismatch is always about what was asked for.
func queueForms(asked Table, quorumFits bool) []Table {
	with := func(defaults Table) Table {
		maps.Copy(defaults, asked)
		return defaults
	}
	kind, chosen := asked[amqp091.QueueTypeArg].(string)
	classic := []Table{with(Table{amqp091.QueueTypeArg: amqp091.QueueTypeClassic}), asked}
	switch {
	case kind == amqp091.QueueTypeQuorum:
		return []Table{with(ownArguments(0)), asked}
	case chosen || !quorumFits:
		return []Table{asked}
	case text(asked, amqp091.QueueOverflowArg) == amqp091.QueueOverflowRejectPublishDLX:
		return classic // a quorum queue takes it, and then drops its oldest messages instead
	}
	return append([]Table{with(ownArguments(0)), with(Table{amqp091.QueueTypeArg: amqp091.QueueTypeQuorum})}, classic...)
}

func (l *link) bind(ctx context.Context, b messaging.Binding) error {
	args, err := l.arguments(b.Arguments)
	if err != nil {
		return err
	}
	return l.call(ctx, func(ch *channel) error {
		if b.ToExchange != "" {
			return ch.ExchangeBind(b.ToExchange, b.RoutingKey, b.Exchange, false, args)
		}
		return ch.QueueBind(b.Queue, b.RoutingKey, b.Exchange, false, args)
	})
}
