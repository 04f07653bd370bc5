package main

import (
	"context"
	"errors"
	"strconv"
	"sync"

	amqp "github.com/rabbitmq/amqp091-go"
)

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
					return errors.New("not confirmed")
				}
			}
			return nil
		}
	}
	return ch.Confirm(false)
}

// plainRPC is the usual recipe: transient queues, no confirms and no
// acknowledgements.
func plainRPC(_ context.Context, c *client, url string, l load, handled func(ticket)) error {
	_, _, err := consumeAMQP(c, url, func(ch *amqp.Channel) (amqp.Queue, error) {
		return ch.QueueDeclare(queueName, false, false, false, false, nil)
	}, true, func(ch *amqp.Channel, d *amqp.Delivery) {
		_ = ch.Publish("", d.ReplyTo, false, false, amqp.Publishing{CorrelationId: d.CorrelationId, Body: d.Body}) // it fails only once the run is over
	})
	if err != nil {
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
			id := strconv.FormatUint(k.ID, 10)
			waiting.Store(id, reply)
			err := ch.Publish("", queueName, false, false, amqp.Publishing{CorrelationId: id, ReplyTo: replyTo, Body: k.write(body)})
			if err == nil {
				handled(ticketIn(<-reply))
			}
			return err
		})
	}
	return err
}
