package main

import (
	"context"
	"crypto/rand"
	"errors"
	"strconv"
	"sync"

	amqp "github.com/rabbitmq/amqp091-go"
)

var errNotConfirmed = errors.New("not confirmed")

func quorum() amqp.Table { return amqp.Table{amqp.QueueTypeArg: amqp.QueueTypeQuorum} }

func dialAMQP(c *client, url string) (*amqp.Connection, *amqp.Channel, error) {
	conn, err := amqp.Dial(url)
	if err != nil {
		return nil, nil, err
	}
	c.onClose(conn.Close)
	ch, err := conn.Channel()
	return conn, ch, err
}

// consumeAMQP declares a queue on a new connection, and passes its messages to f.
func consumeAMQP(c *client, url string, declare func(*amqp.Channel) (amqp.Queue, error), autoAck bool,
	f func(*amqp.Channel, *amqp.Delivery),
) (*amqp.Channel, string, error) {
	_, ch, err := dialAMQP(c, url)
	if err != nil {
		return nil, "", err
	}
	queue, err := declare(ch)
	if err := errors.Join(err, ch.Qos(prefetch, 0, false)); err != nil {
		return nil, "", err
	}
	deliveries, err := ch.Consume(queue.Name, "", autoAck, false, false, false, nil)
	if err != nil {
		return nil, "", err
	}
	go func() {
		for d := range deliveries {
			f(ch, &d)
		}
	}()
	return ch, queue.Name, nil
}

// plainAMQP is amqp091-go by hand: one confirming channel, pipelined, and an
// acknowledgement for each message.
func plainAMQP(_ context.Context, c *client, url string, l load, handled func(ticket)) error {
	_, _, err := consumeAMQP(c, url, func(ch *amqp.Channel) (amqp.Queue, error) {
		return ch.QueueDeclare(queueName, true, false, false, false, quorum())
	}, false, func(_ *amqp.Channel, d *amqp.Delivery) {
		if d.Ack(false) == nil {
			handled(ticketIn(d.Body))
		}
	})
	if err != nil {
		return err
	}
	_, ch, err := dialAMQP(c, url)
	if err != nil {
		return err
	}
	c.newPublisher = func() publishFunc {
		body, confirms := make([]byte, l.size), make([]*amqp.DeferredConfirmation, l.batch)
		return func(_ context.Context, tickets []ticket) (err error) {
			for i, k := range tickets {
				m := amqp.Publishing{Body: k.write(body), DeliveryMode: amqp.Persistent}
				if confirms[i], err = ch.PublishWithDeferredConfirm("", queueName, false, false, m); err != nil {
					return err
				}
			}
			for _, confirm := range confirms {
				if !confirm.Wait() {
					return errNotConfirmed
				}
			}
			return nil
		}
	}
	return ch.Confirm(false)
}

// plainRPC is the usual recipe: transient queues, no confirms and no
// acknowledgements. Guarded, it comes nearer to what Ferry does: a request has
// an ID and expires, is mandatory and confirmed, and is acknowledged once answered.
func plainRPC(guarded bool) library {
	return func(_ context.Context, c *client, url string, l load, handled func(ticket)) error {
		if err := serveEchoes(c, url, guarded); err != nil {
			return err
		}
		var waiting sync.Map // correlation ID → chan []byte
		ch, replyTo, err := consumeAMQP(c, url, func(ch *amqp.Channel) (amqp.Queue, error) {
			return ch.QueueDeclare("", false, false, true, false, nil)
		}, true, func(_ *amqp.Channel, d *amqp.Delivery) {
			if reply, ok := waiting.LoadAndDelete(d.CorrelationId); ok {
				reply.(chan []byte) <- d.Body
			}
		})
		c.newPublisher = func() publishFunc {
			body, reply := make([]byte, l.size), make(chan []byte, 1)
			return oneByOne(func(_ context.Context, k ticket) error {
				request := amqp.Publishing{CorrelationId: strconv.FormatUint(k.ID, 10), ReplyTo: replyTo, Body: k.write(body)}
				if guarded {
					request.MessageId, request.Expiration = rand.Text(), "30000"
				}
				waiting.Store(request.CorrelationId, reply)
				confirm, err := ch.PublishWithDeferredConfirm("", queueName, guarded, false, request)
				if err != nil {
					return err
				}
				if guarded && !confirm.Wait() {
					return errNotConfirmed
				}
				handled(ticketIn(<-reply))
				return nil
			})
		}
		if err != nil || !guarded {
			return err
		}
		return ch.Confirm(false)
	}
}

func serveEchoes(c *client, url string, acknowledged bool) error {
	_, _, err := consumeAMQP(c, url, func(ch *amqp.Channel) (amqp.Queue, error) {
		return ch.QueueDeclare(queueName, false, false, false, false, nil)
	}, !acknowledged, func(ch *amqp.Channel, d *amqp.Delivery) {
		// These fail only once the run is over.
		_ = ch.Publish("", d.ReplyTo, false, false, amqp.Publishing{CorrelationId: d.CorrelationId, Body: d.Body})
		if acknowledged {
			_ = d.Ack(false)
		}
	})
	return err
}
