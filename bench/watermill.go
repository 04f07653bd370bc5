package main

import (
	"context"

	"github.com/ThreeDotsLabs/watermill"
	wamqp "github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/pubsub/gochannel"
)

// watermillMemory is GoChannel. Unless it blocks until each acknowledgement it
// starts a goroutine for each message and keeps no order.
func watermillMemory(blocking bool) library {
	return func(ctx context.Context, c *client, _ string, l load, handled func(ticket)) error {
		channel := gochannel.NewGoChannel(gochannel.Config{OutputChannelBuffer: prefetch, BlockPublishUntilSubscriberAck: blocking}, watermill.NopLogger{})
		c.onClose(channel.Close)
		return useWatermill(ctx, c, channel, channel, l, handled)
	}
}

// watermillAMQP confirms on a quorum queue. Tuned, it has a channel for each
// publisher in place of one for each publish.
func watermillAMQP(tuned bool) library {
	return func(ctx context.Context, c *client, url string, l load, handled func(ticket)) error {
		cfg := wamqp.NewDurableQueueConfig(url)
		cfg.Queue.Arguments = quorum()
		cfg.Publish.ConfirmDelivery = true
		cfg.Consume.Qos.PrefetchCount = prefetch
		if tuned {
			cfg.Publish.ChannelPoolSize = l.publishers
		}
		subscriber, err := wamqp.NewSubscriber(cfg, watermill.NopLogger{})
		if err != nil {
			return err
		}
		c.onClose(subscriber.Close)
		publisher, err := wamqp.NewPublisher(cfg, watermill.NopLogger{})
		if err != nil {
			return err
		}
		c.onClose(publisher.Close)
		return useWatermill(ctx, c, publisher, subscriber, l, handled)
	}
}

func useWatermill(ctx context.Context, c *client, publisher message.Publisher, subscriber message.Subscriber, l load, handled func(ticket)) error {
	messages, err := subscriber.Subscribe(ctx, queueName)
	if err != nil {
		return err
	}
	go func() {
		for m := range messages {
			k := ticketIn(m.Payload)
			m.Ack()
			handled(k)
		}
	}()
	c.newPublisher = func() publishFunc {
		batch := make([]*message.Message, l.batch)
		return func(_ context.Context, tickets []ticket) error {
			for i, k := range tickets {
				batch[i] = message.NewMessage(watermill.NewUUID(), k.write(make([]byte, l.size)))
			}
			return publisher.Publish(queueName, batch...)
		}
	}
	return nil
}
