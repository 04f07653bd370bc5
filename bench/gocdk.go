package main

import (
	"context"
	"errors"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
	"gocloud.dev/pubsub"
	"gocloud.dev/pubsub/mempubsub"
	"gocloud.dev/pubsub/rabbitpubsub"
)

func cdkMemory(ctx context.Context, c *client, _ string, l load, handled func(ticket)) error {
	topic := mempubsub.NewTopic()
	useCDK(ctx, c, topic, mempubsub.NewSubscription(topic, time.Minute), l, handled, nil)
	return nil
}

func cdkAMQP(ctx context.Context, c *client, url string, l load, handled func(ticket)) error {
	publishing, ch, err := dialAMQP(c, url)
	if err != nil {
		return err
	}
	consuming, _, err := dialAMQP(c, url)
	if err != nil {
		return err
	}
	_, err = ch.QueueDeclare(queueName, true, false, false, false, quorum())
	if err := errors.Join(err,
		ch.ExchangeDeclare(queueName, amqp.ExchangeFanout, true, false, false, false, nil),
		ch.QueueBind(queueName, "", queueName, false, nil)); err != nil {
		return err
	}
	// With no prefetch limit: under one its batches never fill, and each waits out a timer.
	subscription := rabbitpubsub.OpenSubscription(consuming, queueName, nil)
	useCDK(ctx, c, rabbitpubsub.OpenTopic(publishing, queueName, nil), subscription, l, handled, func(as func(any) bool) error {
		var p *amqp.Publishing
		if !as(&p) {
			return errors.New("the message cannot be made persistent")
		}
		p.DeliveryMode = amqp.Persistent
		return nil
	})
	return nil
}

func useCDK(ctx context.Context, c *client, topic *pubsub.Topic, subscription *pubsub.Subscription, l load,
	handled func(ticket), beforeSend func(func(any) bool) error,
) {
	receiving, stop := context.WithCancel(ctx)
	c.onClose(func() error {
		stop()
		return errors.Join(topic.Shutdown(ctx), subscription.Shutdown(ctx))
	})
	go func() {
		for {
			m, err := subscription.Receive(receiving)
			if err != nil {
				return // the tally reports what is then missing
			}
			m.Ack()
			handled(ticketIn(m.Body))
		}
	}()
	c.newPublisher = func() publishFunc {
		return oneByOne(func(ctx context.Context, k ticket) error {
			return topic.Send(ctx, &pubsub.Message{Body: k.write(make([]byte, l.size)), BeforeSend: beforeSend})
		})
	}
}
